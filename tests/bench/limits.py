"""peak= and memory= on real models, beside their peers: python tests/bench/limits.py SET_OR_VARIANT..."""

import statistics
from contextlib import suppress

import torch

import turns
from jointscope.internals.listener import Listener, listeners
from limited_steps import GIB, Variant, batch_for, loss_of, model_of, train_in_trainer
from workloads import microseconds

PEERS = ("eager", "inductor")
SETS = {
    "peak": [
        *(f"llama,2,logits,{how}" for how in ("inductor+checkpoints", "peak=5.25GiB")),
        *(f"llama,2,loss,{how}" for how in (*PEERS, "inductor+checkpoints+chunks", "peak=3.79GiB")),
        "llama,2,loss,peak=1GiB",
        *(f"unmasked,8,loss,{how}" for how in ("inductor", "liger", "liger+checkpoints")),
        *(f"unmasked,8,loss,peak={limit}GiB" for limit in (19.37, 4.6, 3.69)),
    ],
    "models": [
        f"{model},loss,{how}"
        for model, limit in (("qwen2,2", 1.5), ("gemma2,1", 4.2), ("vit,64", 1))
        for how in (*PEERS, f"peak={limit}GiB")
    ],
    "memory": [
        *(f"unmasked,8,{each},memory={limit}GiB" for each in ("loss", "break") for limit in (13, 16, 20)),
        *(f"unmasked,8,trainer,memory={limit}GiB" for limit in (12, 15, 18)),
    ],
    "blocks": [
        *(f"unmasked,8,blocks,{how}" for how in ("inductor", "inductor+checkpoints")),
        *(f"unmasked,8,blocks,memory={limit}GiB" for limit in (12.62, 16, 19.84, 60)),
        *(f"unmasked,8,trainer+blocks,memory={limit}GiB" for limit in (6, 9, 12)),
        "llama8b,2,fsdp,memory=22GiB",
    ],
    "24GiB": [
        *(
            f"unmasked,most,{how}{more},24+expandable"
            for how in ("blocks,inductor", "loss,liger")
            for more in ("", "+checkpoints")
        ),
        "unmasked,54,blocks,memory=23GiB,24+expandable",
        "unmasked,32,blocks,memory=100%,24",
    ],
}


class Loop(turns.Worker, Listener):
    def __init__(self, name):
        super().__init__(name)
        self.variant = Variant(*name.split(","))
        self.losses, self.peaks, self.planning = [], [], 0.0
        listeners.append(self)

    def on_plan(self, plan):
        self.planning += plan.planning_seconds if plan else 0.0

    def compile(self):
        self.model = model_of(self.variant)
        if "trainer" in self.variant.compiled:
            loss = train_in_trainer(self.variant, self.model, 20, self.end_step)
            self.say(f"{len(self.peaks)} steps, {self.memory()}, mean loss {loss:.4f}")
            return False
        self.loss = loss_of(self.variant, self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.resize(2 if self.variant.batch == "most" else int(self.variant.batch))
        seconds = [
            microseconds(self.recorded_step, 1) / 1e6 for _ in range(4 if "memory=" in self.name else 1)
        ]
        self.say(
            f"first steps {', '.join(f'{each:.0f}' for each in seconds)} s, planning {self.planning:.1f} s"
        )
        if self.variant.batch == "most":
            self.find_largest_batch()
        self.make_room()
        if self.variant.compiled != "fsdp":
            self.model.cpu()
        return True

    def check(self):
        """Returns the losses."""
        self.model.cuda()
        is_short = self.variant.held_to or (self.variant.model == "unmasked" and "memory=" not in self.name)
        steps = 3 if is_short else (20 if "memory=" in self.name else 50) - len(self.losses)
        rate = 1e6 * self.batch[1].numel() / min(microseconds(self.recorded_step, 1) for _ in range(steps))
        self.say(f"batch {len(self.batch[0])}, {self.memory()}, {rate:,.0f} labels a second")
        self.make_room()
        return self.losses

    def time(self):
        if self.variant.held_to or self.variant.compiled == "fsdp":
            return None
        self.step()
        found = microseconds(self.step, 2) / 1e3
        self.make_room()
        return found

    def resize(self, rows):
        self.batch = batch_for(self.model, rows)
        for each in self.batch if self.variant.batch == "most" else ():
            torch._dynamo.maybe_mark_dynamic(each, 0)

    def step(self):
        (loss := self.loss(*self.batch)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def recorded_step(self):
        self.losses.append(self.step().item())
        self.end_step()

    def end_step(self):
        self.peaks.append(torch.cuda.max_memory_allocated() / GIB)
        torch.cuda.reset_peak_memory_stats()
        if len(self.peaks) < 4:  # others compile on the same GPU
            torch.cuda.empty_cache()

    def make_room(self):
        """For the others' turns."""
        self.optimizer.state.clear()
        self.optimizer.zero_grad()
        torch.cuda.empty_cache()

    def memory(self):
        above = self.peaks[-1] - torch.cuda.memory_allocated() / GIB
        first = ", ".join(f"{each:.2f}" for each in self.peaks[:4])
        return f"at most {max(self.peaks):.2f} GiB (first {first}), last {above:.2f} above what stays"

    def find_largest_batch(self):
        """It grows by a quarter, and then by one."""
        fits = 2
        for growth in (0.25, 0):
            with suppress(torch.OutOfMemoryError):
                while fits < 64:
                    self.resize(rows := fits + max(1, int(growth * fits)))
                    self.step()
                    fits = rows
                    torch.cuda.empty_cache()
            self.optimizer.zero_grad()
            torch.cuda.empty_cache()
        self.resize(fits)
        torch.cuda.reset_peak_memory_stats()


def report(results):
    for name, (losses, times) in results.items():
        model, batch, *_ = name.split(",")
        plain, _ = results.get(f"{model},{batch},loss,inductor", ((), ()))
        apart = ""
        if len(plain) == len(losses) == 50:
            distance = max(abs(mine - its) for mine, its in zip(losses, plain, strict=True))
            apart = f", loss from {losses[0]:.2f} to {losses[-1]:.2f}, at most {distance:.4f} from Inductor's"
        print(f"{name}: {statistics.median(times):.1f} ms ({min(times):.1f} to {max(times):.1f}){apart}")


if __name__ == "__main__":
    report(turns.main(__doc__, Loop, SETS))
