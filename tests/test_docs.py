"""The README's program runs, and the manual names what the package exports."""

import re
from pathlib import Path

import torch
from ranks import on_ranks

import functional_fsdp as ff

ROOT = Path(__file__).parent.parent


@on_ranks(1, 2)
def test_the_readmes_program_learns():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], names)
    x = torch.randn(256, 8)
    assert (names["model"](x) - x.sum(1, keepdim=True)).square().mean() < 1


def test_the_reference_has_every_public_name():
    words = set(re.findall(r"`(\w+)", (ROOT / "docs/reference.md").read_text()))
    assert set(ff.__all__) <= words


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for target in re.findall(r"\]\(([\w./-]+)[#)]", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
