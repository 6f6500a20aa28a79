import uPlot from "./vendor/uplot/uPlot.esm.js";
import { html, useLayoutEffect, useRef } from "./parts.js";
import { counted, number } from "./format.js";

export const COLOURS = ["#5b6cf0", "#e8833a", "#1fa588", "#d9538f", "#9a6be8", "#b59a16", "#2a9fd6", "#8a94a3"];
const HEIGHT = 220;

/** `lines` are {label, x, y, count, not_finite}. Dragging gives `onZoom` a range, and a double click gives it none. */
export function Chart({ title, axis, lines, logarithmic = false, onZoom }) {
  const box = useRef();
  const plot = useRef();
  const zoom = useRef();
  zoom.current = onZoom;
  useLayoutEffect(() => {
    const ink = () => getComputedStyle(box.current).color;
    const style = { stroke: ink, grid: { stroke: "#8882", width: 1 }, ticks: { show: false }, font: "11px system-ui" };
    const options = {
      width: box.current.clientWidth,
      height: HEIGHT,
      scales: { x: { time: axis === "time" }, y: { distr: logarithmic ? 3 : 1 } },
      axes: [{ ...style, size: axis === "time" ? 44 : 32, space: 70 }, { ...style, size: 62, values: (_, ticks) => ticks.map((tick) => (tick == null ? "" : number(tick))) }],
      cursor: { y: false, drag: { setScale: false } },
      hooks: {
        setSelect: [({ select, posToVal, setSelect }) => {
          if (select.width > 2) zoom.current?.({ start: posToVal(select.left, "x"), end: posToVal(select.left + select.width, "x") });
          setSelect({ width: 0, height: 0 }, false);
        }],
      },
      series: [
        { label: axis },
        ...lines.map(({ label, colour }, place) => ({
          label,
          stroke: COLOURS[(colour ?? place) % COLOURS.length],
          width: 1.5,
          points: { show: (_, index) => (plot.current?.data[index] ?? []).filter((y) => y != null).length < 40, size: 4 },
          value: (chart, value, index, at) => number(at == null ? chart.data[index]?.findLast((y) => y !== undefined) : value),
        })),
      ],
    };
    const chart = (plot.current = new uPlot(options, [[], ...lines.map(() => [])], box.current));
    const resizing = new ResizeObserver(() => box.current && chart.setSize({ width: box.current.clientWidth, height: HEIGHT }));
    const redraw = () => chart.redraw(false, true);
    resizing.observe(box.current);
    addEventListener("theme", redraw);
    return () => {
      resizing.disconnect();
      removeEventListener("theme", redraw);
      chart.destroy();
    };
  }, [axis, logarithmic, lines.map((line) => line.label).join("\n")]);
  useLayoutEffect(() => {
    const tables = lines.map(({ x, y }) => [x, logarithmic ? y.map((value) => (value > 0 ? value : null)) : y]);
    plot.current.setData(uPlot.join(tables));
  });
  const sum = (key) => lines.reduce((total, line) => total + line[key], 0);
  return html`<figure class="card chart" aria-label=${title}>
    <figcaption>
      <h3>${title}</h3>
      ${sum("not_finite") > 0 && html`<span class="badge bad">${sum("not_finite").toLocaleString()} NaN or infinite</span>`}
      <span class="dim">${counted(sum("count"), "point")}</span>
    </figcaption>
    <div ref=${box} onDblClick=${() => onZoom?.({})}></div>
  </figure>`;
}

export const lossFirst = (names) => [...names].sort((a, b) => b.includes("loss") - a.includes("loss") || a.localeCompare(b));
