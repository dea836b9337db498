"""The page's look. The colours are Okabe and Ito's, which colour-blind readers can tell apart."""

STYLE = """
:root { color-scheme: light; --ink: #1d2733; --soft: #586574; --rule: #dfe4ea; --wash: #f5f7f9; }
* { box-sizing: border-box; }
body { margin: 0; color: var(--ink); background: #fff; overflow-wrap: anywhere;
  font: 15px/1.5 system-ui, -apple-system, "Segoe UI", Roboto, "Helvetica Neue", sans-serif; }
main { max-width: 1020px; margin: 0 auto; padding: 48px 28px 72px; }
section { margin-top: 48px; }
h1 { font-size: 28px; line-height: 1.25; margin: 14px 0 16px; letter-spacing: -.01em; }
h2 { font-size: 19px; margin: 0 0 6px; break-after: avoid; }
h3 { font-size: 14px; margin: 0; }
p { margin: 6px 0; max-width: 52em; }
small { font-size: 12px; font-weight: 400; color: var(--soft); }
code, pre { font: 12.5px/1.5 ui-monospace, Menlo, Consolas, monospace; }
.about { color: var(--soft); font-size: 13px; }
.about b { color: #0072b2; margin-right: 10px; }
.verdict { font-size: 17px; }
.subject { color: var(--soft); margin-top: 16px; max-width: none; }
.notes { margin: 20px 0 0; padding: 10px 16px 10px 32px; background: #fdf8ec;
  border-left: 3px solid #e69f00; }
.notes li { margin: 3px 0; }
.caption { color: var(--soft); font-size: 13.5px; break-after: avoid; }
.model { font-size: 13.5px; border-left: 2px dashed #9aa5b1; padding-left: 12px; margin-top: 12px; }
.mark { display: inline-block; font-size: 11px; font-weight: 600; padding: 0 7px;
  margin-right: 4px; border: 1px solid; border-radius: 9px; color: #7a5600; }
.failed { color: #a63a00; }

.gains, .facts { display: grid; gap: 16px; margin-top: 14px;
  grid-template-columns: repeat(auto-fit, minmax(210px, 1fr)); }
.gain { border: 1px solid var(--rule); border-radius: 8px; padding: 14px 18px 10px; }
.gain strong { font-size: 30px; line-height: 1.1; margin-right: 6px; }
.facts { gap: 20px 32px; margin-top: 22px; }
dl { display: grid; grid-template-columns: minmax(90px, 2fr) 3fr; gap: 3px 12px; margin: 6px 0;
  font-size: 13.5px; }
dt { color: var(--soft); }
dd { margin: 0; }
.listing { margin-top: 14px; }
pre { margin: 4px 0 0; padding: 8px 12px; background: var(--wash); white-space: pre-wrap; }
.error pre { border-left: 3px solid #d55e00; }

table { width: 100%; margin-top: 12px; border-collapse: collapse; font-size: 14px; }
th, td { padding: 7px 0 7px 14px; text-align: right; vertical-align: top; }
tr { border-bottom: 1px solid var(--rule); }
th { font-weight: 500; }
th:first-child { text-align: left; padding-left: 0; }
thead th { color: var(--soft); font-size: 12.5px; overflow-wrap: normal; vertical-align: bottom; }
thead tr { border-color: var(--ink); }
td, .value { white-space: nowrap; font-variant-numeric: tabular-nums; }
td small { display: block; }

svg { display: block; overflow: visible; }
svg text { font-size: 12px; fill: var(--soft); }
.blue { color: #0072b2; } .orange { color: #e69f00; } .green { color: #009e73; }
.pink { color: #cc79a7; } .grey { color: #a9b3be; } .ink { color: #333d48; }
rect, circle, .point { fill: currentColor; stroke: #fff; stroke-width: 1; }
.hollow { fill: var(--wash); stroke: #7d8996; }
.point.open { fill: #fff; stroke: currentColor; stroke-width: 1.5; }
polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round;
  vector-effect: non-scaling-stroke; }
.thin { stroke-width: 1.3; }
.projected { stroke-dasharray: 6 5; }
.ideal { stroke: #7d8996; stroke-width: 1.5; }
.range { stroke: #10161d; stroke-width: 1.5; }
.grid { stroke: #e9edf1; }
.legend { display: flex; flex-wrap: wrap; gap: 4px 18px; margin: 12px 0; padding: 0;
  font-size: 13px; break-after: avoid; }
.legend li { display: flex; gap: 7px; }
.legend svg { flex: none; margin-top: 3px; }
.bar { display: grid; grid-template-columns: 28% minmax(0, 1fr) 180px; gap: 0 14px;
  align-items: center; padding: 3px 0; font-size: 13.5px; line-height: 1.3; }
.bar + .bar { border-top: 1px solid var(--wash); }
.value { white-space: normal; }
.value small { margin-left: 4px; }
.plot { padding: 12px 18px 28px 58px; }
.axis { margin: 0 18px 0 58px; max-width: none; text-align: center; font-size: 12px;
  color: var(--soft); }
.panels { display: grid; gap: 16px; font-size: 13.5px; line-height: 1.3; align-items: end;
  grid-template-columns: repeat(auto-fill, minmax(290px, 1fr)); }
tr, .bar, .plot, .panel, .gain, .model, .command, .facts { break-inside: avoid; }

@media screen and (max-width: 780px) {
  main { padding: 24px 16px 48px; }
  h1 { font-size: 22px; }
  .verdict { font-size: 16px; }
  thead { display: none; }
  table, tbody { display: block; }
  tbody tr { display: grid; grid-template-columns: repeat(4, 1fr); gap: 4px 8px; padding: 10px 0; }
  tbody th { grid-column: 1 / -1; font-weight: 600; }
  th, td { padding: 0; text-align: left; white-space: normal; }
  td::before { content: attr(data-label); display: block; font-size: 11px; color: var(--soft); }
  td small { font-size: 11px; }
  .bar { grid-template-columns: minmax(0, 1fr) 100px; gap: 0 10px; padding: 5px 0; }
  .bar .name { grid-column: 1 / -1; }
  .value small { display: block; margin: 0; font-size: 11px; }
}
@media print {
  main { padding: 0; }
  section { margin-top: 28px; }
  table { font-size: 11.5px; }
  .bar { grid-template-columns: 32% minmax(0, 1fr) 160px; font-size: 11.5px; padding: 1px 0; }
  thead th, td small { font-size: 10px; }
  th, td { padding: 4px 0 4px 8px; }
}
"""
