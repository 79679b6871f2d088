"""The page's look. The policy admits this sheet alone, by its hash, so a `style` attribute would be ignored."""

STYLE = """
:root {
  color-scheme: light dark; --page: #f4f6f8; --card: #fff; --ink: #1b2430; --dim: #5a6675; --rule: #dfe4ea;
  --bad: #c2372e; --tint: #fcebe9; --warn: #fdf3d7; --good: #11795f;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #10151b; --card: #19202a; --ink: #e4e9ef; --dim: #9aa7b6; --rule: #2d3744;
    --bad: #ff8a7e; --tint: #3a2528; --warn: #3a3218; --good: #55cfae;
  }
}
.c0, .transfer { --c: #3b82d9; } .c1, .waiting, .aside { --c: #eba033; } .c2, .compute { --c: #1fa187; }
.c3, .data { --c: #a06cd5; } .c4 { --c: #e0679c; } .c5 { --c: #53bfe0; } .c6 { --c: #a07850; } .c7 { --c: #9ab22e; }
.other { --c: #9aa5b1; } .bad { --c: var(--bad); }

* { box-sizing: border-box; margin: 0; }
body { background: var(--page); color: var(--ink); font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
main {
  display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); gap: 14px;
  max-width: 1160px; margin: auto; padding: 24px;
}
.wide { grid-column: 1 / -1; }
section, aside { background: var(--card); border: 1px solid var(--rule); border-radius: 10px; padding: 14px 18px; }
aside { background: var(--warn); }
h1 { font-size: 26px; } h2 { font-size: 16px; margin-bottom: 6px; } h3 { font-size: 15px; }
.note, .legend, dt, .spent span { color: var(--dim); font-size: 13px; }
p.note, .legend { margin-top: 6px; }
.state {
  border: 1px solid; border-radius: 12px; padding: 2px 10px; color: var(--dim);
  font-size: 13px; vertical-align: middle; white-space: nowrap;
}
.finished, .running { color: var(--good); } .dead { color: var(--bad); }
dl { display: flex; flex-wrap: wrap; gap: 6px 36px; margin-top: 10px; }
dd { font-size: 22px; font-weight: 600; }

article { border-left: 3px solid var(--bad); margin-top: 10px; padding-left: 12px; }
article header { display: flex; flex-wrap: wrap; align-items: baseline; gap: 0 12px; margin-bottom: 2px; }
code { color: var(--bad); font: inherit; }
.badge { background: var(--bad); color: var(--card); border-radius: 10px; margin-right: 8px; padding: 1px 6px; }
.advice { color: var(--dim); }

.chart { padding: 18px 14px 22px 48px; }
svg { display: block; overflow: visible; }
svg.clip { overflow: hidden; }
rect, circle, polygon { fill: var(--c); }
circle.bad { stroke: var(--card); }
polygon { opacity: 0.25; }
polyline {
  fill: none; stroke: var(--c); stroke-width: 1.75; stroke-linejoin: round; vector-effect: non-scaling-stroke;
}
text { fill: var(--dim); font-size: 12px; }
text.x { text-anchor: middle; } text.y { text-anchor: end; } text.name { fill: var(--ink); font-size: 13px; }
text.number, text.bad { fill: var(--bad); font-weight: 700; }
.grid { stroke: var(--rule); }
.band { fill: var(--bad); opacity: 0.11; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; padding: 0; list-style: none; }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; background: var(--c); }
.legend .dot { border-radius: 50%; }

.spent { display: flex; flex-wrap: wrap; justify-content: space-between; align-items: baseline; gap: 2px 12px; }
.spent b { font-size: 14px; }
.spent svg { margin-bottom: 8px; border-radius: 3px; overflow: hidden; }

table { border-collapse: collapse; font-size: 13px; }
th, td { padding: 5px 10px; text-align: left; vertical-align: top; }
.scroll { overflow-x: auto; }
.matrix { width: 100%; white-space: nowrap; }
.matrix th { max-width: 11em; overflow: hidden; text-overflow: ellipsis; }
.matrix td, .matrix th { border: 1px solid var(--rule); }
.matrix td, .events th { color: var(--dim); }
.matrix b { color: var(--ink); }
.own { background: var(--page); } .slow { background: var(--tint); } .blame { color: var(--bad); font-weight: 600; }
.idle { --c: #3b82d966; } .even { --c: #9aa5b133; } .busy { --c: #eba03399; } .hot { --c: #e0483cb3; }
.loads { width: 100%; margin-top: 10px; table-layout: fixed; white-space: nowrap; }
.loads td, .loads th { padding: 3px 0; border: 1px solid var(--card); background: var(--c); text-align: center; }
.loads tr > :first-child { width: 3.5em; color: var(--dim); }
.events { width: 100%; } .events td { border-top: 1px solid var(--rule); }
.events tr > :first-child { width: 1%; padding-left: 0; text-align: right; white-space: nowrap; }
.samples td { width: 33%; white-space: pre-wrap; }

@media (max-width: 760px) {
  main { grid-template-columns: minmax(0, 1fr); padding: 12px; }
  section, aside { padding: 12px; }
  dl { gap: 6px 24px; }
}
"""
