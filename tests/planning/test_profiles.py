import dataclasses

import pytest

from meshipu import Hardware, Link, UserError, measure_hardware
from meshipu.cli.main import main
from meshipu.cost.makers import PROFILES
from meshipu.report import profiles
from tests.planning.support import PROFILE

VERSION_1 = Hardware(
    "two small accelerators on each host",
    *(2e9, 4e9, 3e9, 1e9, 5e9, 1e-7, 2e-6),
    inside_host=Link(1e9, 1e-6),
    between_hosts=Link(1e8, 2e-5),
    devices_per_host=2,
)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_version_1_is_read(encoding, newline, tmp_path):
    (tmp_path / "copy").write_text(PROFILE.read_text(), encoding, newline=newline)
    assert profiles.read(tmp_path / "copy") == VERSION_1


def test_pasted_spaces_and_a_missing_name_do_no_harm(tmp_path):
    pasted = PROFILE.read_text().replace("name =", "# name =").replace(" ", "\xa0")
    (tmp_path / "rack").write_text(pasted, "utf-8")
    assert profiles.read(tmp_path / "rack") == dataclasses.replace(VERSION_1, name="rack")


def test_what_is_written_is_read_again(tmp_path):
    (tmp_path / "copy").write_text(profiles.to_text(VERSION_1))
    assert profiles.read(tmp_path / "copy") == VERSION_1


def test_a_measured_profile_is_valid(tmp_path):
    measured = measure_hardware(seconds=0.01)
    (tmp_path / "copy").write_text(profiles.to_text(measured))
    stored = profiles.read(tmp_path / "copy")
    assert stored.product_flops == pytest.approx(measured.product_flops, rel=0.01)
    assert stored.shared_cores >= 1 and stored.between_hosts is None


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("meshipu_hardware = 1", "", "no hardware profile"),
        ("meshipu_hardware = 1", "meshipu_hardware = 2", "has version 2"),
        ("meshipu_hardware = 1", "meshipu_hardware = '1'", "without quotes"),
        ("memory = 2e9", "memory = 2,5e9", "not TOML.*line 4"),
        ("memory = 2e9", "memory = 80", "memory is 80; it must be a number of bytes"),
        ("memory = 2e9", "memory = '2GB'", "number of bytes"),
        ("memory = 2e9", "memory = nan", "number of bytes"),
        ("memory = 2e9", "memry = 2e9", "(?s)memory is missing.*Did you mean 'memory'"),
        ("latency = 2e-5", "latency = 20", "between_hosts.latency is 20.*seconds"),
        ("latency = 2e-5", "latency = 2e-5\nshared_cores = 2", "above the first"),
        ("per_host = 2", "per_host = 2.5", "whole number"),
    ],
)
def test_mistakes_are_named(old, new, words, tmp_path):
    (tmp_path / "copy").write_text(PROFILE.read_text().replace(old, new))
    with pytest.raises(UserError, match=words):
        profiles.read(tmp_path / "copy")


@pytest.mark.parametrize("name", PROFILES)
def test_a_makers_profile_can_be_printed_and_read_again(name, tmp_path, capsys):
    assert main(["hardware", f"--like={name}", f"--output={tmp_path / 'copy'}"]) == 0
    assert "not measured" in capsys.readouterr().out
    stored, shipped = profiles.read(tmp_path / "copy"), profiles.resolve(name.upper())
    assert (stored.name, stored.peak_flops) == (shipped.name, shipped.peak_flops)
    assert stored.half_product_flops == pytest.approx(0.7 * stored.peak_flops, rel=0.01)


def test_a_file_comes_before_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "h100").write_text(PROFILE.read_text())
    assert profiles.resolve("h100") == VERSION_1
    with pytest.raises(UserError, match=r"no hardware 'tpu_v5p'.*mean 'tpu-v5p'.*a100, h100"):
        profiles.resolve("tpu_v5p")
