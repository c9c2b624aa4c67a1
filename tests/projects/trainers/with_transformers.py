"""Three epochs of six steps, of two batches each, with every kind of state that a resume has to restore."""

import transformers
from common import OPTIONS, WORLD_SIZE, Net, Noisy, Stream, fault_at, save


class Faults(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        fault_at(state.global_step)

    def on_prediction_step(self, args, state, control, **_):
        fault_at(f"validation{(state.global_step - 1) // 6}")


settings = transformers.TrainingArguments(
    "out",
    use_cpu=True,
    max_steps=OPTIONS.steps or 18,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=OPTIONS.lr,
    lr_scheduler_type="constant_with_warmup" if OPTIONS.variant == "constant" else "cosine",
    warmup_steps=2,
    dataloader_num_workers=OPTIONS.workers,
    dataloader_persistent_workers=OPTIONS.workers > 0,
    ddp_find_unused_parameters=False,
    logging_steps=5,
    eval_on_start=True,
    eval_strategy="steps",
    eval_steps=4,
    save_steps=4,
    save_total_limit=2,
    metric_for_best_model="loss",
    disable_tqdm=True,
    report_to="none",
)
held_out = Noisy(8 * WORLD_SIZE)
patience = transformers.EarlyStoppingCallback(10**6, early_stopping_threshold=10)
trainer = transformers.Trainer(
    Net(),
    settings,
    train_dataset=(Stream if OPTIONS.variant == "stream" else Noisy)(48 * WORLD_SIZE),
    eval_dataset=[held_out[index] for index in range(len(held_out))],
    callbacks=[Faults, patience],
)
result = trainer.train()
losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
facts = [result.global_step, result.training_loss, patience.early_stopping_patience_counter, *losses]
save(weights=trainer.model.state_dict(), facts=facts)
