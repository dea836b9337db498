"""The benchmark's reports show the figures that they are given, and keep names as text."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest

from din_parallel.bench import reports
from din_parallel.errors import ToolkitError, UsageError

HOSTILE = '</title></svg><script>x</script><img src="x"> | `a` [b](c) & *d*'


def run(name, kind="split", ranks=2, speed=1600.0, **changes):
    return {
        "name": name,
        "kind": kind,
        "command": "python train.py",
        "ranks": ranks,
        "status": "ok",
        "global_batch": 512,
        "rows_per_s": speed,
        "speedup": speed / 800,
        "scaling": speed / 1000,
        "efficiency": speed / 1000 / ranks,
        "spread": {"rows_per_s": [speed - 100, speed + 400]},
        "seconds_per_step": 0.4,
        "seconds": {"input": 0.1, "compute": 0.2, "communication": 0.1, "other": 0.0},
        "warmup_seconds": 9.1,
        "peak_memory_bytes": [2**29] * ranks,
        "loss": [[0, 0.8], [10, 0.6], [20, 0.4]],
        **changes,
    }


def failure(name, error="Traceback\nValueError: no data"):
    figures = dict.fromkeys(run(name))
    return {**figures, "name": name, "ranks": 2, "status": "failed", "error": error}


def results(*runs, **changes):
    usual = [run("plain", "plain", 1, 800.0), run("tuned", "tuned", 1, 1000.0), run("split, 2")]
    return {
        "format": reports.FORMAT,
        "version": reports.VERSION,
        "title": "train.py",
        "settings": {"steps": 60, "repeats": 3},
        "machine": {"Cores": "2"},
        "versions": {"TensorFlow": "1.15.5"},
        "verdict": ["Two ranks are twice as fast.", "Compute-bound."],
        "notes": ["No TF2 port was measured."],
        "gains": [{"name": "Tuning", "meaning": "m", "median": 1.25, "low": 1.2, "high": 1.3}],
        "runs": list(runs) or usual,
        **changes,
    }


class Page(HTMLParser):
    """`report.html` as an HTML parser reads it."""

    def __init__(self, given, directory):
        super().__init__()
        reports.write(given, directory)
        self.tree = TreeBuilder()
        self.feed((directory / "report.html").read_text("utf-8").strip())
        self.root = self.tree.close()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag == "meta":
            self.tree.end(tag)

    def handle_endtag(self, tag):
        self.tree.end(tag)

    def handle_data(self, data):
        self.tree.data(data)

    def section(self, heading):
        return self.root.find(f'.//section[h2="{heading}"]')

    def bars(self, heading):
        rows = self.section(heading).findall(".//div[@class='bar']")
        return [[float(rect.get("width")[:-1]) for rect in row.iter("rect")] for row in rows]


def text(element):
    return " ".join("".join(element.itertext()).split())


def test_the_page_opens_with_the_verdict_and_tabulates_each_run(tmp_path):
    page = Page(results(run("a", oversubscribed=True), failure("b"), complete=False), tmp_path)
    assert text(page.root.find(".//h1")) == "Two ranks are twice as fast."
    assert re.search("Incomplete.*No TF2 port", text(page.root.find(".//header")))
    assert ["|".join(map(text, row)) for row in page.root.find(".//tbody")] == [
        "a oversubscribed|2|512|1,600 1,500-2,000|2.00x|1.60x|80%|9.10 s",
        "b failed|2|-|-|-|-|-|-",
    ]
    assert page.section("Failures").find(".//pre").text == "Traceback\nValueError: no data"


def test_bars_are_in_proportion(tmp_path):
    page = Page(results(), tmp_path)
    assert page.bars("Throughput") == [[40], [50], [80]]
    whisker = page.section("Throughput").findall(".//line[@class='range']")[-3]
    assert (whisker.get("x1"), whisker.get("x2")) == ("75.00%", "100.00%")
    assert page.bars("Efficiency") == [[80], [100], [80]]
    assert page.bars("Where a step's time goes")[0] == [25, 50, 25, 0]
    assert page.bars("Peak memory") == [[50], [50], [50, 50]]


def test_a_port_s_step_is_not_broken_down(tmp_path):
    page = Page(results(run("a"), run("p", "port", seconds=None, seconds_per_step=0.2)), tmp_path)
    assert page.bars("Where a step's time goes")[1] == [50]
    assert "200 ms not broken down" in text(page.root)
    assert "| p | 200 ms (not broken down) | - |" in (tmp_path / "report.md").read_text()


def test_a_projection_continues_its_mode_and_states_its_model(tmp_path):
    projection = {"name": "split", "model": "t = a + b/n.", "points": [{"ranks": 4, "scaling": 2}]}
    page = Page(results(run("a", speed=2000.0), projections=[projection]), tmp_path)
    chart = page.section("Speed-up over one tuned device")
    lines = {e.get("class"): e.get("points") for e in chart.find("div").iter("polyline")}
    assert lines["ideal"] == "0.00,100.00 100.00,0.00"
    assert lines["projected blue"] == "50.00,50.00 100.00,50.00"
    assert "Projection for split: 2.00x at 4 ranks. t = a + b/n." in text(chart)


def test_a_long_loss_curve_is_thinned_but_keeps_its_spike(tmp_path):
    loss = [[step, 8.0 if step == 12345 else 0.0] for step in range(50000)]
    chart = Page(results(run("a", loss=loss)), tmp_path).section("Loss against wall time")
    heights = [p.split(",")[1] for p in chart.find("div//polyline").get("points").split()]
    assert len(heights) < 500 and heights.count("0.00") == 1


@pytest.mark.parametrize(
    "losses", [[0.5], [0, 0], [-3, -3], [1e-320, 2e-320], [1.7e308, -1.7e308], [1e308] * 2]
)
def test_any_loss_stays_inside_its_frame(tmp_path, losses):
    given = results(run("a", loss=list(enumerate(losses))))
    line = Page(given, tmp_path).section("Loss against wall time").find("div//polyline")
    places = [float(place) for place in re.split("[ ,]", line.get("points"))]
    assert len(places) == 2 * len(losses) and all(0 <= place <= 100 for place in places)


def test_nothing_measured_gives_no_empty_charts(tmp_path):
    page = Page(results(failure("a"), failure("b", None), gains=[]), tmp_path)
    assert [text(h) for h in page.root.iter("h2")] == ["Results", "Failures", "Method"]
    assert "None" not in text(page.root) + (tmp_path / "report.md").read_text()


def test_bytes_sent_are_shown_only_when_measured():
    assert "Sent" not in reports.summary(results())
    assert reports.summary(results(run("a", bytes_per_step=1536))).endswith("1.50 KiB")


def test_hostile_names_stay_text_and_the_page_asks_for_nothing(tmp_path):
    given = results(
        run(HOSTILE, "port", command=HOSTILE),
        failure("f", f"```\n{HOSTILE}"),
        title=HOSTILE,
        verdict=[HOSTILE],
        machine={HOSTILE: HOSTILE},
    )
    root = Page(given, tmp_path).root
    for place in ("h1", "bdi", "code", "dt", "dd"):
        assert root.find(f".//{place}").text == HOSTILE
    assert not [e for e in root.iter() if e.tag in ("script", "img", "link", "a")]
    assert not [e for e in root.iter() if {"src", "href", "style"} & set(e.attrib)]
    digest = base64.b64encode(hashlib.sha256(root.find(".//style").text.encode()).digest())
    policy = root.find(".//meta[@http-equiv='Content-Security-Policy']").get("content")
    assert policy.startswith(f"default-src 'none'; style-src 'sha256-{digest.decode()}'")
    assert f"````\n```\n{HOSTILE}\n````" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    "name, escaped",
    [
        ("a|b\nc", r"a\|b\\nc"),
        ("`a` *b* _c_ d_e", r"\`a\` \*b\* \_c\_ d_e"),
        ("<b>&amp;", "&lt;b&gt;&amp;amp;"),
        ("![a](http://b) www.c", r"!\[a\](http\://b) www\.c"),
        ("1. a", r"1\. a"),
        ("---", r"\---"),
        ("1.5x", "1.5x"),
    ],
)
def test_markdown_keeps_names_as_text(tmp_path, name, escaped):
    reports.write(results(run(name)), tmp_path)
    row = f"| {escaped} | 2 | 512 | 1,600 (1,500-2,000) | 2.00x | 1.60x | 80% | 9.10 s |"
    assert row in (tmp_path / "report.md").read_text().splitlines()


def test_the_summary_is_aligned_and_cannot_drive_the_terminal():
    lines = reports.summary(results(run("a\x1b[2J\n"), run("模型"), run("n" * 80))).splitlines()
    assert lines[0] == "Two ranks are twice as fast."
    header, _, control, wide, long_name, its_figures = lines[-6:]
    assert control.startswith(r"a\x1b[2J\n ") and long_name == "n" * 80
    assert len(header) == len(control) == len(wide) + 2 == len(its_figures)


def test_the_json_is_strict(tmp_path):
    reports.write(results(run("caf\udce9 é", scaling=float("nan"))), tmp_path)
    written = reports.read(tmp_path)["runs"][0]
    assert (written["name"], written["scaling"]) == (r"caf\udce9 é", None)


def test_a_failed_write_leaves_the_earlier_files_whole(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    reports.write(results(), tmp_path)
    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(ToolkitError, match=r"results\.json: No space left"):
        reports.write(results(title="later"), tmp_path)
    assert reports.read(tmp_path) == results()
    assert sorted(os.listdir(tmp_path)) == ["report.html", "report.md", "results.json"]


def least(**changes):
    entry = {"name": "a", "ranks": 1, "rows_per_s": 5, "speedup": None, **changes}
    return {"version": 1, "runs": [entry]}


def test_the_least_that_a_file_may_hold_serves_every_report(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(least()), encoding="utf-8-sig")
    given = reports.read(tmp_path / "a.json")
    assert Page(given, tmp_path).bars("Throughput") == [[100]]
    assert "5.00" in reports.summary(given)
    assert "1.00x (spread unknown)" in reports.compare(given, given, ("a", "b"))


@pytest.mark.parametrize(
    "content, cause",
    [
        (None, "No such file"),
        (b"{", "not JSON"),
        (b"\xff\xfe", "not JSON"),
        pytest.param(b"[" * 100000, "not JSON", id="deep"),
        ([], "another kind"),
        ({**least(), "format": "other"}, "another kind"),
        ({"version": True, "runs": []}, "`version` must be"),
        ({"version": 2}, "upgrade"),
        ({"version": 1}, "no `runs`"),
        ({"version": 1, "runs": [None]}, "`runs[0]` must be an object"),
        ({"version": 1, "runs": [{"name": "a"}]}, "has no `ranks`"),
        ({"version": 1, "runs": least()["runs"] * 2}, "two runs are named 'a'"),
        (least(name=None), "has no `name`"),
        (least(rows_per_s="5"), "`runs[0].rows_per_s` must be a finite number"),
        (least(rows_per_s=float("nan")), "finite"),
        (least(rows_per_s=10**400), "finite"),
        (least(spread={"rows_per_s": [1]}), "a pair"),
        ({**least(), "machine": []}, "`machine` must be an object"),
    ],
)
def test_an_unusable_file_is_named_with_its_cause(tmp_path, content, cause):
    path = tmp_path / "results.json"
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(UsageError) as raised:
        reports.read(tmp_path)
    assert str(path) in str(raised.value) and cause in str(raised.value)


def test_compare_matches_runs_by_name_and_says_what_else_differs():
    a = results(run("up"), run("near"), run("down"), run("broke"), run("gone"))
    b = results(
        run("new"),
        failure("broke"),
        run("down", speed=800.0),
        run("near", speed=1760.0),
        run("up", speed=3200.0, global_batch=1024),
        versions={"TensorFlow": "2.15.1"},
    )
    lines = [" ".join(line.split()) for line in reports.compare(a, b, ("x", "y")).splitlines()]
    assert lines[:2] == ["A: x", "B: y"]
    assert lines[5:] == [
        "up 1,600 (1,500-2,000) 3,200 (3,100-3,600) 2.00x (B is faster)",
        "near 1,600 (1,500-2,000) 1,760 (1,660-2,160) 1.10x (ranges overlap)",
        "down 1,600 (1,500-2,000) 800 (700-1,200) 0.50x (B is slower)",
        "broke 1,600 (1,500-2,000) failed -",
        "gone 1,600 (1,500-2,000) - only in A",
        "new - 1,600 (1,500-2,000) only in B",
        "",
        "up: the global batch differs, 512 in A and 1,024 in B.",
        "broke: failed in B.",
        "",
        "Besides the figures, the files differ in:",
        "Versions, TensorFlow",
        "A: 1.15.5",
        "B: 2.15.1",
    ]


def test_the_reports_import_neither_tensorflow_nor_numpy():
    code = "import sys, din_parallel.bench.reports; print({'numpy', 'tensorflow'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"set()"
