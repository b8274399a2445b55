from functools import partial

import torch

import tuner


def chunked(hidden, weight, chunk):
    parts = [(hidden @ rows.T).logsumexp(1) for rows in weight.split(chunk)]
    return torch.stack(parts).logsumexp(0)


class LogPartition(tuner.Tunable):
    name = "log_partition"
    fields = (tuner.Field("tokens", bucketed=True), tuner.Field("width"), tuner.Field("vocab"))

    def shape(self, hidden, weight):
        if not (hidden.dim() == weight.dim() == 2 and hidden.dtype == weight.dtype == torch.float32):
            raise ValueError("hidden and weight must be float32 matrices")
        return {"tokens": len(hidden), "width": hidden.shape[1], "vocab": len(weight)}

    def configs(self, bucket, device):
        return tuner.grid(chunk=[4096, 256, 1024, 16384])

    def bind(self, config, problem, device, compiled):
        return partial(chunked, **config)

    def case(self, problem, scenario, tensors):
        hidden = tensors.normal("hidden", (problem["tokens"], problem["width"]), torch.float32)
        weight = tensors.normal("weight", (problem["vocab"], problem["width"]), torch.float32, std=0.05)
        return tuner.Case({"hidden": hidden, "weight": weight})

    def reference(self, problem, args):
        return {"result": (args["hidden"].double() @ args["weight"].double().T).logsumexp(1)}


LOG_PARTITION = LogPartition()
