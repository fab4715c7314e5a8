import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import pytest
from filelock import FileLock
from hypothesis import settings
from support import SMALL, base_model, run, widened

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def once(tmp_path_factory, worker_id):
    """Make a folder once for all the workers of a test run."""
    root = tmp_path_factory.getbasetemp()
    root = root if worker_id == "master" else root.parent

    def make(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                fill(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return make


@pytest.fixture(scope="session")
def data(once):
    """Eight small worlds in one trace format."""

    def build(trace):
        sizes = {"train": 8, "validation": 3, "test": 4, "5x5": 0}
        options = {"task": "gridworld", "trace": trace, "task_options": SMALL, "sizes": sizes}
        return once(f"data-{trace}", lambda out: run("data", out=out, **options))

    return build


@pytest.fixture(scope="session")
def trained(once, data):
    """A tiny model that knows those eight by heart."""

    def train(trace):
        recipe = {"config": "configs/sft/tiny.yaml", "max_steps": 130, "candidates": 1}
        recipe |= {"per_device_train_batch_size": 8, "validation_count": 0, "bf16": False}
        recipe |= {
            "tiny": {
                "hidden_size": 64,
                "head_dim": 32,
                "num_hidden_layers": 2,
                "max_position_embeddings": 1024,
            }
        }
        folder = data(trace)
        return once(
            f"model-{trace}", lambda out: run("sft", dataset_name=folder, output_dir=out, **recipe)
        )

    return train


@pytest.fixture(scope="session")
def known_worlds(once, data):
    """The eight that the trained models know, and three that belong to validation."""
    splits = [data("cot") / f"{split}.jsonl" for split in ("train", "validation")]
    return once("known.jsonl", lambda out: out.write_text("".join(f.read_text() for f in splits)))


@pytest.fixture(scope="session")
def base(once):
    return once("base", base_model)


@pytest.fixture(scope="session")
def wide(once, trained):
    model = trained("cot")
    return once("wide", lambda out: widened(model, out))


@pytest.fixture
def hub(once, base, monkeypatch):
    """Run from a folder in which the published models' names lead to stand-ins."""
    from published import stand_ins

    monkeypatch.chdir(once("hub", lambda out: stand_ins(out, base)))
