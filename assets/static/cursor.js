// One cursor across all charts, moved by mouse, touch or keyboard. At a step, it shows the rows that were trained on.
(() => {
  const { MARGIN, plots, zoom, zoomBy } = trainwright.charts;
  const { place, number } = trainwright.axes;
  const REACH_PX = 8; // Within which the cursor goes to the point nearest the pointer, so that a spike is easy to hit.
  const MOST_READ = 8;
  const DWELL_MS = 200;
  const DOUBLE_CLICK_MS = 250;

  let cursor = null; // The `plot` that is pointed at, `x` on its `axis`, and the `name` of the nearest line.
  let dwell;

  const inner = (plot) => [plot.clientWidth - MARGIN.l - MARGIN.r, plot.clientHeight - MARGIN.t - MARGIN.b];
  const share = (value, [start, end]) => (value - start) / (end - start);
  const across = (plot, x) => MARGIN.l + inner(plot)[0] * share(x, plot.figure.x);
  const down = (plot, y) => MARGIN.t + inner(plot)[1] * (1 - Math.min(1, share(plot.figure.log ? Math.log10(y) : y, plot.figure.y)));
  const isShown = ({ x: [start, end] }, x) => x >= start && x <= end;
  const stepOf = ({ axis }, line, index) => (axis === "step" ? line.x : line.steps)?.[index];
  const least = (items, cost) => items.map((item) => [cost(item), item]).reduce((a, b) => (b[0] < a[0] ? b : a), [Infinity])[1];

  function xAt(plot, clientX) {
    const [start, end] = plot.figure.x;
    return start + ((end - start) * (clientX - plot.getBoundingClientRect().left - MARGIN.l)) / inner(plot)[0];
  }

  function interpolated(value, from, to) {
    const after = from.findIndex((knot) => knot >= value);
    if (after < 1) return from[0] === value ? to[0] : undefined;
    return to[after - 1] + share(value, [from[after - 1], from[after]]) * (to[after] - to[after - 1]);
  }

  // Where the cursor is on a chart's own axis, if it is in view there.
  function cursorOn({ figure }) {
    if (!cursor) return;
    const link = [...plots].find((plot) => plot.figure.clock)?.figure.clock;
    const x = figure.axis === cursor.axis ? cursor.x : link && interpolated(cursor.x, ...(figure.axis === "clock" ? link : [link[1], link[0]]));
    return isShown(figure, x) ? x : undefined;
  }

  // Of a crowd, the one that is pointed at and the first that have a colour. Of a scatter plot, the points at `x`.
  function linesRead({ lines, ticks }, x) {
    const there = ticks ? lines.filter((line) => line.x.includes(x)) : lines;
    if (there.length <= MOST_READ || !lines.some((line) => ticks || line.run || line.dots)) return there;
    const first = there.filter((line) => line.colour >= 0).slice(0, MOST_READ);
    return there.filter((line) => first.includes(line) || line.name === cursor.name);
  }

  // Each line's point nearest to `x`. A line that has ended before it has none.
  function readings(plot, x) {
    return linesRead(plot.figure, x).flatMap((line) => {
      const index = least([...line.x.keys()], (at) => Math.abs(line.x[at] - x));
      const isPast = x > line.x.at(-1) && !line.dots && across(plot, x) - across(plot, line.x.at(-1)) > REACH_PX;
      return isPast || index === undefined ? [] : [{ line, x: line.x[index], y: line.y[index], smoothed: line.smoothed?.[index], step: stepOf(plot.figure, line, index) }];
    });
  }

  function made(tag, className, ...children) {
    const element = Object.assign(document.createElement(tag), { className });
    element.append(...children.filter(Boolean));
    return element;
  }

  function placed(element, left, top) {
    Object.assign(element.style, { left: `${left}px`, top: top === undefined ? "" : `${top}px` });
    return element;
  }

  function value({ unit, axis }, { y, step }) {
    if (y === null) return axis === "clock" && step === undefined ? "no reading" : "not finite";
    return number(y) + (unit && unit !== "%" ? ` ${unit}` : unit);
  }

  function tooltip(plot, found, x) {
    const { figure } = plot;
    const main = found.find(({ line }) => line.name === cursor.name) ?? found[0];
    const entry = (reading) => {
      const notes = [
        typeof reading.smoothed === "number" && `smoothed ${number(reading.smoothed)}`,
        reading.step !== main.step && place("step", 0, reading.step),
      ];
      const name = made("span", `key c${reading.line.colour}`, reading.line.name);
      return made("p", "", name, made("b", "", value(figure, reading)), made("span", "faint", notes.filter(Boolean).join(" · ")));
    };
    const title = figure.ticks ? `${figure.axis} ${figure.ticks.find(([at]) => at === x)?.[1]}` : place(figure.axis, main.x, main.step);
    const tip = made("div", "tip", made("h4", "", title), made("div", "values", ...found.map(entry)));
    if (main.line.run && main.step) tip.append(rowsOf(main.line.run, main.step));
    plot.querySelector(".cursor").append(tip);
    const [box, at] = [plot.getBoundingClientRect(), across(plot, x)];
    const isRight = box.left + at + 14 + tip.offsetWidth < innerWidth - 8;
    const left = isRight ? at + 14 : at - 14 - tip.offsetWidth;
    // On a phone it fits on neither side, and would lie under the finger.
    box.left + left < 8 ? placed(tip, (box.width - tip.offsetWidth) / 2, box.height) : placed(tip, left, MARGIN.t);
  }

  let rows = {};
  function rowsOf(id, step) {
    const address = `live/run/rows-brief?${new URLSearchParams({ id, step })}`;
    if (rows.address !== address) {
      const mine = (rows = { address, element: made("div", "rows-brief") });
      clearTimeout(dwell);
      dwell = setTimeout(async () => {
        trainwright.redraw(mine.element, (await trainwright.fetchPage(address, {}, () => false)) ?? "");
        if (rows === mine) show();
      }, DWELL_MS);
    }
    return rows.element;
  }

  function show() {
    if (cursor && (!cursor.plot.isConnected || cursor.plot.figure.axis !== cursor.axis)) cursor = null;
    for (const plot of plots) {
      const layer = plot.querySelector(".cursor") ?? plot.appendChild(made("div", "cursor"));
      const x = cursorOn(plot);
      const found = x === undefined ? [] : readings(plot, x);
      layer.replaceChildren();
      if (x === undefined) continue;
      layer.append(placed(made("i", "rule"), across(plot, x)));
      for (const { line, x, y } of found.filter((each) => each.y !== null && isShown(plot.figure, each.x))) {
        const top = down(plot, y);
        if (top <= plot.clientHeight - MARGIN.b) layer.append(placed(made("i", `dot c${line.colour}`), across(plot, x), top));
      }
      if (!found.length) continue;
      if (plot === cursor.plot) tooltip(plot, found, x);
      else layer.append(made("p", "reading", ...found.map((each) => made("span", `key c${each.line.colour}`, value(plot.figure, each)))));
    }
  }

  function moveTo(next) {
    cursor = next && { ...next, axis: next.plot.figure.axis };
    if (!next) clearTimeout(dwell), (rows = {});
    show();
  }

  const pointsOf = ({ figure }) => figure.lines.flatMap(({ name, x, y }) => x.map((at, index) => ({ name, x: at, y: y[index] }))).filter(({ x }) => isShown(figure, x));

  function pointAt(plot, { clientX, clientY }) {
    const box = plot.getBoundingClientRect();
    const [[width, height], { x: xs, y: ys, log }] = [inner(plot), plot.figure];
    const nearest = least(pointsOf(plot), ({ x, y }) => {
      const dx = Math.abs(box.left + MARGIN.l + width * share(x, xs) - clientX);
      const up = y === null ? 1 : Math.max(0, Math.min(1, share(log ? Math.log10(y) : y, ys)));
      const dy = box.top + MARGIN.t + height * (1 - up) - clientY;
      return dx <= REACH_PX ? Math.hypot(dx, dy) : 1e4 * dx + Math.abs(dy);
    });
    moveTo(nearest && { plot, ...nearest });
  }

  // Only the Run page has a place for them.
  function openRows() {
    const reading = cursor && readings(cursor.plot, cursor.x).find(({ line, step }) => line.run && step);
    if (!reading || !location.pathname.endsWith("/run")) return;
    trainwright.setQuery({ rows: String(reading.step) });
    trainwright.refresh();
  }

  function byKey(plot, { key, shiftKey }) {
    const { figure } = plot;
    const at = cursor?.plot === plot ? cursor : { x: cursorOn(plot) ?? figure.x[1], name: figure.lines[0]?.name };
    const places = pointsOf(plot).filter(({ name }) => figure.ticks || name === at.name);
    if (figure.ticks) places.sort((one, other) => one.x - other.x);
    const index = places.indexOf(least(places, ({ x, name }) => Math.abs(x - at.x) + 1e-12 * (name !== at.name)));
    const stride = shiftKey ? Math.ceil(places.length / 20) : 1;
    const go = (to) => moveTo(to && { plot, ...to });
    const to = (next) => go(places[Math.max(0, Math.min(places.length - 1, next))]);
    const ranked = (sign) => go(least(places, ({ y }) => (y === null ? Infinity : sign * y)));
    return {
      ArrowLeft: () => to(index - stride),
      ArrowRight: () => to(index + stride),
      ArrowUp: () => ranked(-1),
      ArrowDown: () => ranked(1),
      Home: () => to(0),
      End: () => to(Infinity),
      "+": () => zoomBy(figure, 0.25, cursorOn(plot)),
      "=": () => zoomBy(figure, 0.25, cursorOn(plot)),
      "-": () => zoomBy(figure, 4, cursorOn(plot)),
      0: () => zoom(figure, ...figure.whole),
      Enter: openRows,
      Escape: () => moveTo(null),
    }[key];
  }

  const plotOf = ({ target }) => [target.closest?.(".plot")].find((plot) => plot?.figure);
  const fingers = new Map(); // Where each came down, and where it is.
  let pressed = null;
  let click = null;

  document.addEventListener("keydown", (event) => {
    const action = plotOf(event) && !event.ctrlKey && !event.metaKey && !event.altKey && byKey(plotOf(event), event);
    if (!action) return;
    event.preventDefault();
    action();
    const said = trainwright.float("tw-said", cursor?.plot.querySelector(".tip")?.innerText ?? "");
    said.role = "status";
  });
  document.addEventListener("focusout", (event) => plotOf(event) === cursor?.plot && !event.relatedTarget?.closest(".chart-tools") && !pressed && moveTo(null));
  // Plotly would take a finger for a drag, and keep the page from scrolling.
  document.addEventListener("touchstart", (event) => plotOf(event) && event.stopPropagation(), true);
  document.addEventListener("pointerdown", (event) => {
    const plot = plotOf(event);
    pressed = plot && !event.button ? { plot, from: event.clientX } : null;
    if (pressed && event.pointerType === "touch") fingers.set(event.pointerId, [event.clientX, event.clientX]);
    if (plot) pointAt(plot, event);
    else if (!event.target.closest(".chart-tools")) moveTo(null);
  });
  document.addEventListener("pointermove", (event) => {
    const plot = plotOf(event);
    fingers.get(event.pointerId)?.splice(1, 1, event.clientX);
    if (plot && fingers.size < 2 && (!pressed || event.pointerType === "touch")) pointAt(plot, event);
    else if (cursor && event.pointerType !== "touch" && (!pressed || Math.abs(event.clientX - pressed.from) > REACH_PX)) moveTo(null);
  });
  document.addEventListener("pointerup", (event) => {
    const [was, touches] = [pressed, [...fingers.values()]];
    pressed = null;
    fingers.clear();
    if (!was) return;
    const { plot } = was;
    if (touches.length === 2) {
      // What was under each finger stays under it.
      const [before, after] = [0, 1].map((when) => touches.map((finger) => xAt(plot, finger[when])));
      const scale = Math.abs((before[1] - before[0]) / (after[1] - after[0]));
      if (scale > 0 && scale < Infinity) zoom(plot.figure, ...plot.figure.x.map((end) => before[0] + (end - after[0]) * scale));
    } else if (Math.abs(event.clientX - was.from) < REACH_PX) {
      clearTimeout(click);
      if (click) (click = null), zoom(plot.figure, ...plot.figure.whole);
      else click = setTimeout(() => ((click = null), openRows()), DOUBLE_CLICK_MS);
    }
  });
  document.addEventListener("pointercancel", () => ((pressed = null), fingers.clear()));
  document.addEventListener("tw-charted", show);

  Object.assign(trainwright, { cursorOn });
})();
