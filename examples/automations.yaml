# prefect automation create --from-file examples/automations.yaml
# Replace each `do-nothing` with your alert, such as:
#   {type: send-notification, block_document_id: <a Slack or email block>, subject: ..., body: "{{ event.payload }}"}
automations:
  - name: A night regressed
    trigger:
      type: event
      posture: Reactive
      expect: [reprise.regression.regressed]
      match_related: {prefect.resource.role: deployment, prefect.resource.name: nightly}
      threshold: 1
    actions: [{type: do-nothing}] # {{ event.payload.text }} is the whole report.

  - name: A rerun diverged, or could not be verified
    trigger:
      type: event
      posture: Reactive
      expect: [reprise.verdict.diverged, reprise.verdict.unverifiable]
      threshold: 1
    actions: [{type: do-nothing}]

  - name: A night failed
    trigger:
      type: event
      posture: Reactive
      expect: [prefect.flow-run.Failed, prefect.flow-run.Diverged, prefect.flow-run.Crashed]
      match_related: {prefect.resource.role: deployment, prefect.resource.name: nightly}
      threshold: 1
    actions: [{type: do-nothing}]

  - name: A night passed without a verdict
    trigger:
      type: event
      posture: Proactive
      expect: [reprise.verdict.*]
      threshold: 1
      within: 93600 # 26 hours
    actions: [{type: do-nothing}]
