// The x-axes of the charts: their ticks, and a place on each in words.
(() => {
  const GAPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800, 2592000];
  const DAY = 86400;

  const grouped = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 0 });

  // As `units.number` words it.
  function number(value) {
    if (Math.abs(value) >= 1e9 || (value && Math.abs(value) < 0.001)) return value.toExponential(2).replace(/\.?0*e\+?/, "e");
    return Math.abs(value) >= 1000 ? grouped(value) : String(Number(value.toPrecision(4)));
  }

  // In units down to `finest` seconds.
  function duration(seconds, finest = 1) {
    if (seconds < 60) return `${Number(seconds.toFixed(2))} s`;
    const whole = Math.round(seconds);
    const parts = [[Math.floor(whole / 3600), "h"], [Math.floor(whole / 60) % 60, "min"], [finest < 60 && whole % 60, "s"]];
    return parts.filter(([count]) => count).map((part) => part.join(" ")).join(" ");
  }

  const clock = (seconds, options) => new Date(1000 * seconds).toLocaleString("en-GB", { hourCycle: "h23", ...options });
  const [DATE, MINUTE] = [{ day: "numeric", month: "short" }, { hour: "2-digit", minute: "2-digit" }];

  function timeTicks(axis, [start, end], most) {
    const gap = GAPS.find((each) => (end - start) / each <= most) ?? (end - start) / most;
    const offset = axis === "clock" ? -60 * new Date(1000 * start).getTimezoneOffset() : 0;
    const tickvals = [];
    for (let at = Math.ceil((start + offset) / gap) * gap - offset; at <= end; at += gap) tickvals.push(at);
    const words = (at) => {
      if (axis !== "clock") return duration(at, gap);
      return clock(at, (at + offset) % DAY ? { ...MINUTE, second: gap < 60 ? "2-digit" : undefined } : DATE);
    };
    return { tickvals, ticktext: tickvals.map(words) };
  }

  // Plotly's settings for the ticks of a chart that is `width` pixels wide.
  function ticks(axis, range, width) {
    const most = Math.max(2, Math.floor(width / 80));
    if (axis === "time" || axis === "clock") return timeTicks(axis, range, most);
    const prefix = axis === "step" ? { tickprefix: "step ", showtickprefix: "first" } : { ticksuffix: " tokens", showticksuffix: "first" };
    return { ...prefix, tickformat: axis === "step" ? ",d" : "~s", nticks: most + 2, dtick: range[1] - range[0] < most ? 1 : undefined };
  }

  function place(axis, x, step) {
    const words = {
      tokens: () => `${grouped(x)} tokens`,
      time: () => duration(x),
      clock: () => clock(x, { ...DATE, ...MINUTE, second: "2-digit", timeZoneName: "short" }),
    }[axis]?.();
    return [step !== undefined && `step ${grouped(step)}`, words].filter(Boolean).join(" · ");
  }

  trainwright.axes = { ticks, place, number };
})();
