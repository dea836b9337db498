"""The benchmark's reports show the figures that they are given, and keep names as text."""

import base64
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest

from din_parallel.bench import reports
from din_parallel.bench.reports import charts
from din_parallel.commands.main import main
from din_parallel.errors import ToolkitError, UsageError

HOSTILE = '</title></svg><script>x</script><img src="x"> | `a` [b](c) & *d*'
RELEASED = Path(__file__).parents[1] / "fixtures" / "v1" / "bench"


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


@pytest.fixture
def no_matplotlib(monkeypatch):
    """Also saves the second that drawing takes."""
    monkeypatch.delitem(sys.modules, charts.__name__)
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)


class Page(HTMLParser):
    """`report.html` as an HTML parser reads it."""

    def __init__(self, given, directory):
        super().__init__()
        reports.write_reports(given, directory)
        self.tree = ElementTree.TreeBuilder()
        self.feed((directory / "report.html").read_text("utf-8").strip())
        self.root = self.tree.close()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in ("meta", "img"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        self.tree.end(tag)

    def handle_data(self, data):
        self.tree.data(data)

    def section(self, heading):
        return self.root.find(f'.//section[h2="{heading}"]')

    def charts(self):
        """Each chart's SVG, parsed."""
        sources = (image.get("src").split(",") for image in self.root.iter("img"))
        return [ElementTree.fromstring(base64.b64decode(data)) for _, data in sources]


def bars(figure):
    """For each row, the lengths that are laid end to end in it."""
    (axes,) = figure.axes
    rows = [[] for _ in axes.get_yticks()]
    for piece in axes.patches:
        row = rows[round(float(piece.get_y() + piece.get_height() / 2))]
        assert piece.get_x() == pytest.approx(sum(row))
        row.append(round(piece.get_width(), 9))
    assert axes.get_xlim()[0] == 0 and axes.get_xlim()[1] >= max(map(sum, rows))
    return rows


def text(element):
    return " ".join("".join(element.itertext()).split())


def test_the_page_opens_with_the_verdict_and_tabulates_each_run(tmp_path, no_matplotlib):
    page = Page(results(run("a", oversubscribed=True), failure("b"), complete=False), tmp_path)
    assert text(page.root.find(".//h1")) == "Two ranks are twice as fast."
    assert re.search("Incomplete.*No TF2 port", text(page.root.find(".//header")))
    assert ["|".join(map(text, row)) for row in page.root.find(".//tbody")] == [
        "a oversubscribed|2|512|1,600 1,500-2,000|2.00x|1.60x|80%|9.10 s",
        "b failed|2|-|-|-|-|-|-",
    ]
    assert page.section("Failures").find(".//pre").text == "Traceback\nValueError: no data"


@pytest.mark.every_stack
def test_bars_are_in_proportion():
    throughput = charts.throughput(results())
    assert bars(throughput) == [[800], [1000], [1600]]
    assert throughput.axes[0].lines[-1].get_xydata().tolist() == [[1500, 2], [2000, 2]]
    assert throughput.axes[0].get_xlim()[1] >= 2000
    assert bars(charts.efficiency(results())) == [[0.8], [1], [0.8]]
    assert bars(charts.steps(results()))[0] == [0.1, 0.2, 0.1, 0]
    assert bars(charts.memory(results())) == [[2**29], [2**29], [2**29, 2**29]]


def test_a_name_that_is_cut_short_in_a_chart_keeps_its_mark():
    (axes,) = charts.throughput(results(run("long " * 50, oversubscribed=True))).axes
    assert axes.get_yticklabels()[0].get_text().endswith("long ... (oversubscribed)")


def test_the_ideal_efficiency_is_in_view():
    assert charts.efficiency(results(run("a", speed=200.0))).axes[0].get_xlim()[1] > 1


def test_a_port_s_step_is_not_broken_down(tmp_path, no_matplotlib):
    given = results(run("a"), run("p", "port", seconds=None, seconds_per_step=0.2))
    assert bars(charts.steps(given))[1] == [0.2]
    assert "200 ms not broken down" in text(Page(given, tmp_path).root)
    assert "| p | 200 ms (not broken down) | - |" in (tmp_path / "report.md").read_text()


@pytest.mark.every_stack
def test_a_projection_continues_its_mode_and_states_its_model(tmp_path, no_matplotlib):
    projection = {"name": "split", "model": "t = a + b/n.", "points": [{"ranks": 4, "scaling": 2}]}
    given = results(run("a", speed=2000.0), run("_p", "port"), projections=[projection])
    (axes,) = charts.scaling(given).axes
    lines = {line.get_label().strip(): line.get_xydata().tolist() for line in axes.lines}
    assert lines == {
        "split": [[2, 2]],
        "split: projection, not measured": [[2, 2], [4, 2]],
        "_p": [[2, 1.6]],
        "Ideal": [[1, 1], [4, 4]],
    }
    assert [label.get_text().strip() for label in axes.get_legend().get_texts()] == list(lines)
    section = Page(given, tmp_path).section("Speed-up over one tuned device")
    assert "Projection for split: 2.00x at 4 ranks. t = a + b/n." in text(section)


def only_losses(points):
    return {"runs": [{"name": "a", "ranks": 1, "loss": points}]}


def test_a_long_loss_curve_is_thinned_but_keeps_its_spike():
    given = only_losses([[step, 8.0 if step == 12345 else 0.0] for step in range(50000)])
    paths = ElementTree.fromstring(charts.draw(given)["losses"]).findall(".//*[@clip-path]")
    (curve,) = (path.get("d") for path in paths if "#0072b2" in path.get("style", ""))
    heights = [float(height) for height in re.findall(r"[ML] \S+ (\S+)", curve)]
    assert len(heights) < 500 and heights.count(min(heights)) == 1
    assert max(heights) - min(heights) > 50


@pytest.mark.every_stack
@pytest.mark.parametrize(
    "losses", [[0.5], [0, 0], [-3, -3], [1e-320, 2e-320], [1.7e308, -1.7e308], [1e308] * 2]
)
def test_any_loss_stays_inside_its_frame(losses):
    given = only_losses(list(enumerate(losses)))
    assert charts.draw(given)["losses"]
    (axes,) = charts.losses(given).axes
    axes.autoscale_view()
    places = axes.transLimits.transform(axes.lines[0].get_xydata())
    assert places.shape == (len(losses), 2) and ((places >= 0) & (places <= 1)).all()


@pytest.mark.every_stack
def test_names_in_charts_stay_text_whatever_the_users_matplotlibrc_says(tmp_path):
    names = [r"$\nonsense{$ a\$b", "<script>x</script> & 模型", "a\x1b\uffff"]
    with matplotlib.rc_context({"text.usetex": True}):
        drawn = Page(results(*(run(name, "port") for name in names)), tmp_path).charts()
    assert len(drawn) == 6
    for chart in drawn:
        assert {*names[:2], r"a\x1b\uffff"} <= {element.text for element in chart.iter()}


def test_without_matplotlib_the_page_has_its_tables_and_says_so(tmp_path, no_matplotlib, capfd):
    page = Page(results(), tmp_path)
    assert not page.charts()
    for heading in ("Results", "Where a step's time goes", "Loss against wall time", "Peak memory"):
        assert len(page.section(heading).findall(".//tbody/tr")) == 3
    for said in (text(page.root.find(".//header")), capfd.readouterr().err):
        assert "pip install matplotlib" in said and "din-parallel bench report" in said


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
    assert not [e for e in root.iter() if e.tag in ("script", "link", "a")]
    assert not [e for e in root.iter() if {"href", "style"} & set(e.attrib)]
    sources = [e.get("src").partition(",")[0] for e in root.iter() if "src" in e.attrib]
    assert sources == ["data:image/svg+xml;base64"] * 6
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
def test_markdown_keeps_names_as_text(tmp_path, no_matplotlib, name, escaped):
    reports.write_reports(results(run(name)), tmp_path)
    row = f"| {escaped} | 2 | 512 | 1,600 (1,500-2,000) | 2.00x | 1.60x | 80% | 9.10 s |"
    assert row in (tmp_path / "report.md").read_text().splitlines()


def test_the_summary_is_aligned_and_cannot_drive_the_terminal():
    lines = reports.summary(results(run("a\x1b[2J\n"), run("模型"), run("n" * 80))).splitlines()
    assert lines[0] == "Two ranks are twice as fast."
    header, _, control, wide, long = lines[-5:]
    assert control.startswith(r"a\x1b[2J\n ") and long.split()[:3] == ["n" * 80, "2", "512"]
    assert len(header) == len(control) == len(wide) + 2 == len(long)


def test_the_json_is_strict(tmp_path):
    reports.write_results(results(run("caf\udce9 é", scaling=float("nan"))), tmp_path)
    written = reports.read(tmp_path)["runs"][0]
    assert (written["name"], written["scaling"]) == (r"caf\udce9 é", None)


def test_a_failed_write_leaves_the_earlier_files_whole(tmp_path, monkeypatch, no_matplotlib):
    def full(*_):
        raise OSError(28, "No space left on device")

    reports.write_results(results(), tmp_path)
    reports.write_reports(results(), tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ToolkitError, match=r"results\.json: No space left"):
        reports.write_results(results(title="later"), tmp_path)
    with pytest.raises(ToolkitError, match=r"report\.md: No space left"):
        reports.write_reports(results(title="later"), tmp_path)
    assert reports.read(tmp_path) == results()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert sorted(before) == ["report.html", "report.md", "results.json"]


def least(**changes):
    entry = {"name": "a", "ranks": 1, "rows_per_s": 5, "speedup": None, **changes}
    return {"version": 1, "runs": [entry]}


def test_the_least_that_a_file_may_hold_serves_every_report(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(least()), encoding="utf-8-sig")
    given = reports.read(tmp_path / "a.json")
    assert len(Page(given, tmp_path).charts()) == 1 and bars(charts.throughput(given)) == [[5]]
    assert "5.00" in reports.summary(given)
    assert "1.00x (spread unknown)" in reports.compare(given, given, ("a", "b"))


@pytest.mark.every_stack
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
        (least(name=None), "`runs[0].name` must be text"),
        (least(ranks=1.5), "`runs[0].ranks` must be a whole number"),
        (least(loss=[[0, 1], [1, "x"]]), "`runs[0].loss[1][1]` must be a finite number"),
        pytest.param(least(loss=[[0, 0]] * 500001), "1,000,000 values", id="many"),
        pytest.param(least(name="a" * 34000000), "32 MiB", id="large"),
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


def test_the_results_of_many_contenders_open(tmp_path):
    given = results(*(run(f"port {n}", loss=[[1.5, 0.5]] * 500) for n in range(64)))
    reports.write_results(given, tmp_path)
    assert reports.read(tmp_path) == given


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


@pytest.mark.every_stack
def test_results_of_the_first_release_give_the_report_that_it_wrote(tmp_path, capfd):
    shutil.copy(RELEASED / "results.json", tmp_path)

    assert main(["bench", "report", str(tmp_path)]) == 0

    written, released = ((d / "report.md").read_text("utf-8") for d in (tmp_path, RELEASED))
    assert written.split() == released.split()
    assert re.findall(r"^[|#].*", written, re.M) == re.findall(r"^[|#].*", released, re.M)
    assert (tmp_path / "report.html").read_text("utf-8").count("<img ") == 6
    assert (tmp_path / "results.json").read_bytes() == (RELEASED / "results.json").read_bytes()
    assert "split, 2 ranks 2 6 166 (163-170) 0.96x" in " ".join(capfd.readouterr().out.split())


def test_results_of_the_first_release_open_whole_and_compare(capfd):
    assert reports.read(RELEASED) == json.loads((RELEASED / "results.json").read_bytes())

    assert main(["bench", "compare", str(RELEASED), str(RELEASED)]) == 0

    lines = [" ".join(line.split()) for line in capfd.readouterr().out.splitlines()]
    assert "split, 2 ranks 166 (163-170) 166 (163-170) 1.00x (ranges overlap)" in lines
    assert "größe <b> 32.0 32.0 1.00x (spread unknown)" in lines
    assert "broken failed failed -" in lines


def test_importing_the_commands_imports_no_large_library():
    large = {"numpy", "tensorflow", "matplotlib", "rich", "jinja2", "jsonschema"}
    code = f"import sys, din_parallel.commands.main; print({large} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"set()"
