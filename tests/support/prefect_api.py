"""The Prefect server, through the calls that its UI makes."""

import re
from collections import Counter
from pathlib import Path

import httpx

from tests.support.waiting import wait_for

FINAL = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")
_POLL_S = 1  # Each answer costs the server a share of the cores that the tests are short of.


class PrefectApi:
    def __init__(self, facts):
        """`facts` is what `reprise up --json` prints."""
        self.url = facts["api_url"]
        self.password_file = Path(facts["password_file"])
        self.password = self.password_file.read_text().strip()
        self._auth = tuple(self.password.split(":"))

    def request(self, method, path, body=None):
        def answers():
            response = httpx.request(method, self.url + path, json=body, auth=self._auth, timeout=60)
            # With 503 the server asks its client to try again, as when SQLite is locked.
            return [] if response.status_code == 503 else [response]

        (response,) = wait_for(answers, f"an answer to {path}")
        return response.json() if response.raise_for_status().content else None

    def trigger(self, deployment="train/nightly", name=None, **parameters):
        found = self.request("GET", f"/deployments/name/{deployment}")
        return self.request(
            "POST",
            f"/deployments/{found['id']}/create_flow_run",
            {"parameters": parameters} | ({"name": name} if name else {}),
        )["id"]

    def flow_run(self, flow_run_id):
        return self.request("GET", f"/flow_runs/{flow_run_id}")

    def flow_run_of(self, run):
        runs = self.request("POST", "/flow_runs/filter", {"sort": "START_TIME_DESC"})
        return next(each["id"] for each in runs if each["labels"].get("reprise.run_folder") == str(run.root))

    def final_state(self, flow_run_id):
        wait_for(
            lambda: self.flow_run(flow_run_id)["state_type"] in FINAL,
            "the end of the flow run",
            every_s=_POLL_S,
        )
        return self.flow_run(flow_run_id)["state"]

    def wait_until_the_worker_lets_go(self, flow_run_id, times):
        """It reports a crash twice, and the second report would undo a retry that came in between."""
        wanted = {
            "event": {"name": ["prefect.worker.executed-flow-run"]},
            "related": {"id": [f"prefect.flow-run.{flow_run_id}"]},
        }
        wait_for(
            lambda: self.request("POST", "/events/filter", {"filter": wanted})["total"] >= times, "the worker"
        )

    def _set_state(self, flow_run_id, **state):
        self.request("POST", f"/flow_runs/{flow_run_id}/set_state", {"state": state, "force": True})

    def retry(self, flow_run_id):
        self._set_state(flow_run_id, type="SCHEDULED", name="AwaitingRetry")

    def pause(self, flow_run_id):
        self._set_state(
            flow_run_id, type="PAUSED", name="Suspended", state_details={"pause_reschedule": True}
        )

    def cancel(self, flow_run_id):
        self._set_state(flow_run_id, type="CANCELLING")

    def _task_runs(self, flow_run_id):
        wanted = {"flow_runs": {"id": {"any_": [flow_run_id]}}, "sort": "EXPECTED_START_TIME_ASC"}
        return self.request("POST", "/task_runs/filter", wanted)

    def tasks(self, flow_run_id):
        """The newest of each name."""
        return {each["name"]: each for each in self._task_runs(flow_run_id)}

    def assert_graph(self, flow_run_id, graph):
        """`graph` has the upstream tasks of some, as the UI draws them. A wait in the queue may or may not show."""
        self.wait_for_tasks(flow_run_id, dict.fromkeys(graph, "Completed"))
        nodes = dict(self.request("GET", f"/flow_runs/{flow_run_id}/graph-v2")["nodes"])
        for node in (node for node in nodes.values() if node["label"] in graph):
            upstream = {nodes[each["id"]]["label"] for each in node["parents"]}
            assert {name for name in upstream if not name.startswith("queue for")} == graph[node["label"]], (
                upstream
            )
        self.assert_tidy(flow_run_id)

    def assert_tidy(self, flow_run_id):
        """Of a flow run that is over: no task is open, each arrow points forwards, and nothing is shown twice."""

        def all_over():
            tasks = self._task_runs(flow_run_id)
            return all(each["state_type"] in FINAL for each in tasks) and {each["id"]: each for each in tasks}

        tasks = wait_for(all_over, "all tasks to end", 120, _POLL_S)
        for task in tasks.values():
            assert task["state_name"] != "RolledBack"
            for upstream in (tasks[each["id"]] for inputs in task["task_inputs"].values() for each in inputs):
                assert upstream["end_time"] <= task["start_time"], (upstream["name"], task["name"])
        shown = Counter(each["key"] or each["type"] for each in self._artifacts(flow_run_id))
        assert "progress" not in shown
        assert set(shown.values()) == {1}, shown

    def wait_for_tasks(self, flow_run_id, states):
        def have_arrived():
            tasks = self.tasks(flow_run_id)
            return (
                all(tasks.get(name, {}).get("state_name") == state for name, state in states.items())
                and tasks
            )

        return wait_for(have_arrived, f"the tasks {states}", 120, _POLL_S)

    def _artifacts(self, flow_run_id):
        return self.request(
            "POST", "/artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [flow_run_id]}}}
        )

    def artifacts(self, flow_run_id):
        return {each["key"] or each["type"]: each for each in self._artifacts(flow_run_id)}

    def wait_for_the_dask_worker(self, flow_run_id, task="element 0"):
        task_run_id = self.wait_for_tasks(flow_run_id, {task: "Running"})[task]["id"]
        wait_for(
            lambda: "runs in Slurm job" in self.logs(flow_run_id, task_run_id), "the worker", every_s=_POLL_S
        )

    def wait_for_usage(self, flow_run_id):
        """Only a task on the node can see what rank 0 uses, which the progress bar then says."""

        def has_answered():
            bar = self.artifacts(flow_run_id).get("progress", {})
            return re.search(r"Rank 0 on n\d uses [\d.]+ GB", bar.get("description", ""))

        wait_for(has_answered, "the progress bar", every_s=_POLL_S)

    def logs(self, flow_run_id, task_run_id=None):
        wanted = {"flow_run_id": {"any_": [flow_run_id]}} | (
            {"task_run_id": {"any_": [task_run_id]}} if task_run_id else {}
        )
        return "\n".join(line["message"] for line in self.request("POST", "/logs/filter", {"logs": wanted}))
