"""The example notebook, in a real Jupyter kernel."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import studies, versions_of
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec


@pytest.fixture
def execute(tmp_path):
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager._kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(120)

    def execute(code):
        messages = []
        reply = client.execute_interactive(code, timeout=300, output_hook=messages.append)["content"]
        assert reply["status"] == "ok", reply
        return next((each["content"]["data"] for each in messages if each["msg_type"] == "execute_result"), None)

    yield execute
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
@versions_of("notebook.ipynb")
def test_cells_are_tuned_shown_and_found_again_by_a_script(examples, lent_hosts, execute):
    notebook = json.loads((examples / "notebook.ipynb").read_text())
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    *_, shown, count = map(execute, cells)
    assert "Winner" in shown["text/plain"]
    assert "<table" in shown["text/html"]
    assert count["text/plain"] == "500"
    assert any(trial.value and trial.params["num_workers"] for trial in studies()[0].trials)
    page = execute(cells[2].replace("trials=4", "trials=1, name='<img src=x onerror=alert(1)>'"))["text/html"]
    assert ("<img" in page, "&lt;img" in page) == (False, True)

    def lookup(code, factor):
        return f"""
{code}
try:
    print(speedtune.load_best(Waves(), transform=scaled_by({factor})).batch_size)
except speedtune.NotTunedError:
    print("not tuned")
"""

    changed = [(cells[1], 2), (cells[1], 3), (cells[1].replace("sin", "cos"), 2), (cells[1].replace("500", "501"), 2)]
    script = cells[0] + "".join(lookup(*each) for each in changed)
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.splitlines() == ["32", "not tuned", "not tuned", "not tuned"], run.stderr


@pytest.mark.slow
def test_enable_keeps_the_samples_of_a_dataset_in_a_cell(execute, photos):
    execute(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\nimport glob, observing, oracle, torch"
    )
    execute(f"""
from PIL import Image
from torchvision import transforms as T

class Photos(torch.utils.data.Dataset):
    paths, transform = sorted(glob.glob("{photos}/*/*")), T.Compose([T.RandomResizedCrop(32), T.ToTensor()])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))

def job():
    return observing.epochs(torch.utils.data.DataLoader(Photos(), 4, shuffle=True, num_workers=1))""")
    assert execute("oracle.assert_same(job)['stack'] > 0")["text/plain"] == "True"
