"""The recipe again in plain PyTorch: one row at a time, dense, in float64."""

import torch
import transformers

from tests import tiny


def load(folder):
    # The other ways to multiply by experts have no float64.
    options = {"dtype": torch.float64, "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def logits(model, prompt_ids, response_ids):
    """Over the real tokens, at the positions that predict the response."""
    ids = torch.tensor([[*prompt_ids, *response_ids]])
    return model(ids).logits[0, len(prompt_ids) - 1 : -1, : tiny.TOKENS]


def both_logits(student, teacher, row):
    with torch.no_grad():
        theirs = logits(teacher, row["teacher_prompt_ids"], row["response_ids"])
    return logits(student, row["prompt_ids"], row["response_ids"]), theirs


def kl(student_logits, teacher_logits):
    log_p, log_q = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def update_loss(student, teacher, rows, config):
    temperature = config.rollout.temperature or 1
    losses = []
    for row in rows:
        ours, theirs = both_logits(student, teacher, row)
        top = theirs.topk(config.objective.k)
        per_token = kl(ours.gather(-1, top.indices) / temperature, top.values / temperature)
        losses.append(per_token[torch.tensor(row["loss_mask"]).bool()])
    if config.objective.reduction == "token":
        return torch.cat(losses).mean()
    return torch.stack([row.mean() for row in losses if len(row)]).mean()


def replay(config, workdir, rates, update_loss=update_loss):
    """Trains on a run's saved rollouts. Returns the student, and each step's loss and norm."""
    student, teacher = load(config.student.model), load(config.teacher.model)
    adamw = torch.optim.AdamW(student.parameters(), weight_decay=config.optimizer.weight_decay)
    history = []
    for step, rate in enumerate(rates, 1):
        rows = tiny.read_jsonl(workdir / "rollouts" / f"{step}.jsonl")
        adamw.param_groups[0]["lr"] = rate
        updates = []
        for share in torch.arange(len(rows)).tensor_split(config.train.updates_per_rollout):
            adamw.zero_grad()
            loss = update_loss(student, teacher, [rows[index] for index in share], config)
            loss.backward()
            limit = config.optimizer.clip_norm or float("inf")
            updates.append(
                [loss.item(), torch.nn.utils.clip_grad_norm_(student.parameters(), limit)]
            )
            adamw.step()
        history.append(torch.tensor(updates).mean(0).tolist())
    return student, history


def change_error(start, expected, actual):
    """The worst tensor's error, relative to how far training moved that tensor."""
    triples = zip(start.parameters(), expected.parameters(), actual.parameters(), strict=True)
    # A vision tower does not move.
    sizes = [((got - want).norm(), (want - was).norm().clamp(1e-30)) for was, want, got in triples]
    return max((error / change).item() for error, change in sizes)
