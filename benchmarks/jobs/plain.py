"""The workloads of speed.py, in the plain AdamW loop of contestants.py."""

from functools import partial

import torch
from torch.utils.data import DataLoader, Dataset

from jobs.job import Job, Losses, Prepare, unchanged
from workloads import Workload, loss_fn


def train(workload: Workload, data: Dataset, prepare: Prepare = unchanged) -> Losses:
    model = workload.make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(data, workload.batch_size, shuffle=True)
    model, loader, optimizer = prepare(model, loader, optimizer, loss_fn=loss_fn)
    while True:
        for x, y in loader:
            optimizer.zero_grad()
            loss = loss_fn(model(x), y)
            loss.backward()
            optimizer.step()
            yield loss


def job(workload: Workload) -> Job:
    return Job(partial(workload.make_dataset, 0), partial(train, workload))
