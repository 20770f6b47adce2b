import re
from importlib.metadata import version

import yaml

from scripts.generate import generated_files
from tests.support.files import ROOT


def test_the_crd_the_protocol_code_and_the_reference_tables_match_their_sources():
    stale = [
        str(path.relative_to(ROOT)) for path, text in generated_files().items() if path.read_text() != text
    ]
    assert not stale, "run `make generate`"


def test_the_chart_names_the_images_that_this_version_builds():
    assert yaml.safe_load((ROOT / "charts/phasewise/Chart.yaml").read_text())["appVersion"] == version(
        "phasewise"
    )


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
