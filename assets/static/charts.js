// Draws each `data-figure` with Plotly. A zoom goes into the address, and the console answers with that part's points.
(() => {
  const MARGIN = { l: 46, r: 12, t: 6, b: 22 };
  const MARKS = { checkpoint: ["triangle-up", "good", 0], "not finite": ["x", "bad", 1], extended: ["diamond", "accent", 1] };
  const BUSY_SHARE = 0.1; // Of the time, that redrawing for new data may take.

  let loading;
  const plotly = () =>
    (loading ??= new Promise((onload) => {
      const onerror = () => setTimeout(() => ((loading = null), plotly().then(onload)), 2000);
      document.head.append(Object.assign(document.createElement("script"), { src: trainwright.plotly, onload, onerror }));
    }));

  const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
  // Plotly reads some markup in names.
  const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

  const isGrey = (line) => line.colour < 0;

  function traces({ lines: given, marks, y, log, ticks }) {
    // In a crowd the first lines matter most, so they lie on top.
    const lines = ticks || given.some(isGrey) ? given.toReversed().sort((one, other) => isGrey(other) - isGrey(one)) : given;
    const style = (line, width) => ({ x: line.x, name: asText(line.name), line: { color: colour(`c${line.colour}`), width: isGrey(line) ? 1 : width, simplify: false } });
    const faint = lines.length > 2 ? 0.16 : 0.28;
    const raw = lines.map((line) => ({
      ...style(line, line.smoothed ? 1 : 1.75),
      y: line.y,
      mode: line.dots ? "lines+markers" : "lines",
      marker: { size: (ticks ? 9 : 5) - 2 * isGrey(line) },
      cliponaxis: false,
      opacity: line.smoothed ? faint : 1,
      showlegend: !line.smoothed && !isGrey(line),
    }));
    const smoothed = lines.filter((line) => line.smoothed).map((line) => ({ ...style(line, 2), y: line.smoothed, mode: "lines" }));
    // A point between two gaps makes no line.
    const alone = lines.filter((line) => !line.dots).flatMap((line) => {
      const lone = [...line.y.keys()].filter((at) => line.y[at] !== null && (line.y[at - 1] ?? line.y[at + 1] ?? null) === null);
      const marker = { size: 4, color: colour(`c${line.colour}`) };
      return lone.length ? [{ x: lone.map((at) => line.x[at]), y: lone.map((at) => line.y[at]), mode: "markers", marker, showlegend: false }] : [];
    });
    const marked = Object.entries(marks).map(([name, x]) => {
      const [symbol, tone, end] = MARKS[name];
      const height = y[end] + 0.02 * (y[1 - end] - y[end]);
      return { name, x, y: x.map(() => (log ? 10 ** height : height)), mode: "markers", marker: { symbol, size: 8, color: colour(tone) }, cliponaxis: false };
    });
    const isFaint = ({ opacity }) => opacity < 1;
    return [...raw.filter(isFaint), ...smoothed, ...raw.filter((trace) => !isFaint(trace)), ...alone, ...marked];
  }

  // As many as have room, each cut to its share of it. The cursor reads them whole.
  function givenTicks({ ticks, x: [start, end] }, width) {
    const shown = [];
    for (const tick of ticks) if (!shown.length || (width * (tick[0] - shown.at(-1)[0])) / (end - start) >= 40) shown.push(tick);
    const most = Math.max(6, Math.floor(width / shown.length / 6.5));
    const cut = (text) => (text.length > most ? `…${text.slice(1 - most)}` : text);
    return { tickvals: shown.map(([at]) => at), ticktext: shown.map(([, text]) => asText(cut(text))) };
  }

  function layout(figure, width, height) {
    const axis = { zeroline: false, gridcolor: colour("line"), automargin: false };
    const [low, high] = figure.log ? figure.y.map((end) => 10 ** end) : figure.y;
    const largest = Math.max(-low, high);
    const tickformat = largest < 0.01 || largest >= 1e9 || (figure.log && low < 0.001) ? ".2~e" : largest >= 1e4 ? "~s" : ",~g";
    // Left alone, Plotly would label every digit of a decade.
    const decades = figure.y[1] - figure.y[0];
    const dtick = !figure.log || decades < 0.6 ? undefined : (0.3 * height) / decades > 20 ? "D2" : Math.ceil((30 * decades) / height);
    const ticks = figure.ticks ? givenTicks(figure, width - MARGIN.l) : trainwright.axes.ticks(figure.axis, figure.x, width - MARGIN.l);
    return {
      width,
      height,
      margin: MARGIN,
      font: { family: getComputedStyle(document.querySelector(".tw")).fontFamily, size: 11, color: colour("faint") },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      showlegend: false,
      hovermode: false,
      dragmode: "zoom",
      xaxis: { ...axis, type: "linear", range: [...figure.x], showgrid: false, tickangle: 0, fixedrange: Boolean(figure.ticks), ...ticks },
      yaxis: { ...axis, type: figure.log ? "log" : "linear", range: [...figure.y], fixedrange: true, dtick, tickformat, labelalias: { "0e+0": "0" }, nticks: Math.max(4, Math.round(height / 36)), ticklabelstandoff: 4 },
    };
  }

  // The whole of a run is no zoom, so that it goes on growing.
  function zoom({ axis, whole, lines, ticks }, start, end) {
    if (ticks) return;
    const gaps = lines.map(({ x }) => (x.at(-1) - x[0]) / (x.length - 1)).filter((gap) => gap > 0);
    const narrowest = axis === "step" || axis === "clock" ? 4 : Math.min(4 * Math.min(...gaps), (whole[1] - whole[0]) / 1000);
    const width = Math.max(end - start, narrowest);
    const from = Math.max(whole[0], Math.min((start + end - width) / 2, whole[1] - width));
    const ends = [from, from + width].map((at) => Number(at.toFixed(axis === "time" ? 3 : 1)));
    trainwright.setQuery({ zoom: width < whole[1] - whole[0] ? [axis, ...ends].join("_") : "" });
    trainwright.refresh();
  }

  function zoomBy(figure, factor, centre = (figure.x[0] + figure.x[1]) / 2) {
    const half = (factor * (figure.x[1] - figure.x[0])) / 2;
    zoom(figure, centre - half, centre + half);
  }

  const resized = new ResizeObserver(() => update(true));

  function draw(plot, text) {
    const isNew = !plot.figure;
    plot.figure = JSON.parse(text);
    const options = { displayModeBar: false, showSendToCloud: false, doubleClick: false, showTips: false, showAxisDragHandles: false };
    const canvas = plot.querySelector(".canvas") ?? plot.appendChild(Object.assign(document.createElement("div"), { className: "canvas", ariaHidden: "true" }));
    Plotly.react(canvas, traces(plot.figure), layout(plot.figure, plot.clientWidth, plot.clientHeight), options);
    if (!isNew) return;
    resized.observe(plot);
    canvas.on("plotly_relayout", (change) => {
      if (!("xaxis.range[0]" in change)) return;
      plot.drawn = null; // The zoom that comes back may be the one that it had.
      zoom(plot.figure, change["xaxis.range[0]"], change["xaxis.range[1]"]);
      setTimeout(update, 1000, true);
    });
  }

  const plots = new Set();
  let [timer, restUntil, address, isHeld] = [null, 0, null, false];

  async function update(isUrgent) {
    for (const plot of plots) {
      if (plot.isConnected) continue;
      plots.delete(plot);
      resized.unobserve(plot);
      if (plot.figure) Plotly.purge(plot.querySelector(".canvas"));
    }
    const all = [...document.querySelectorAll("[data-figure] > .plot")];
    if (!all.length) return;
    await plotly();
    clearTimeout(timer);
    const rest = isUrgent || address !== location.search || all.some((plot) => !plot.figure) ? 0 : restUntil - performance.now();
    // Redrawing would end a drag.
    if (rest > 0 || isHeld) return void (timer = setTimeout(update, isHeld ? 100 : rest, isUrgent));
    const began = performance.now();
    for (const plot of all.filter(({ isConnected, clientWidth }) => isConnected && clientWidth)) {
      const text = plot.parentNode.dataset.figure;
      const wanted = [plot.clientWidth, plot.clientHeight, colour("card"), text].join();
      if (plot.drawn !== wanted) draw(plot, text);
      plot.drawn = wanted;
      plots.add(plot);
    }
    [address, restUntil] = [location.search, began + (performance.now() - began) / BUSY_SHARE];
    document.dispatchEvent(new Event("tw-charted"));
  }

  function save({ figure }) {
    const [width, height] = [1000, 500];
    const plain = layout(figure, width, height);
    const title = { text: asText(document.title.replace(/Trainwright$/, figure.title)), x: 0.02, font: { size: 16, color: colour("ink") } };
    const framed = {
      ...plain,
      title,
      font: { ...plain.font, family: "sans-serif", size: 13 },
      margin: { l: 70, r: 45, t: 50, b: 40 },
      paper_bgcolor: colour("card"),
      showlegend: true,
      legend: { orientation: "h" },
    };
    const filename = figure.title.toLowerCase().replace(/\W+/g, " ").trim().replaceAll(" ", "-");
    Plotly.downloadImage({ data: traces(figure), layout: framed }, { format: "png", width, height, scale: 2, filename });
  }

  function toggle(name) {
    const hidden = new URLSearchParams(location.search).getAll("hide");
    trainwright.setQuery({ hide: hidden.includes(name) ? hidden.filter((each) => each !== name) : [...hidden, name] });
    trainwright.refresh();
  }

  document.addEventListener("tw-drawn", () => update(false));
  document.addEventListener("pointerdown", ({ target, button }) => (isHeld = !button && Boolean(target.closest(".plot"))), true);
  for (const kind of ["pointerup", "pointercancel", "blur"]) addEventListener(kind, () => setTimeout(() => (isHeld = false)), kind !== "blur");
  document.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-save], [data-line], [data-zoom]");
    if (!button) return;
    const { line, zoom: factor } = button.dataset;
    if (line !== undefined) return toggle(line);
    // A toolbar's own chart, or else the first below it.
    const below = (plot) => button.compareDocumentPosition(plot) & Node.DOCUMENT_POSITION_FOLLOWING;
    const plot = [...document.querySelectorAll(".plot")].find(below);
    if (plot?.figure) factor ? zoomBy(plot.figure, Number(factor), trainwright.cursorOn(plot)) : save(plot);
  });
  // Gradio marks the body when the system turns dark.
  new MutationObserver(() => update(true)).observe(document.body, { attributeFilter: ["class"] });

  // It loads beside Gradio on a page with charts. Any other page fetches it for later, once it has nothing else to do.
  if (/\/(run|compare|sweep|machine)$/.test(location.pathname)) plotly();
  else setTimeout(() => document.head.append(Object.assign(document.createElement("link"), { rel: "prefetch", href: trainwright.plotly })), 3000);

  trainwright.charts = { MARGIN, plots, zoom, zoomBy };
})();
