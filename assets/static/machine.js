// What Machine and a run's telemetry need beyond `data-param`.
(() => {
  // The page is drawn after the browser has looked for the address's anchor.
  let wanted = location.hash === "#processes" ? "processes" : null;

  function reveal() {
    const element = wanted && document.getElementById(wanted);
    if (!element) return;
    wanted = null;
    element.scrollIntoView({ block: "start" });
  }

  document.addEventListener("tw-drawn", reveal);
  document.addEventListener("click", (event) => {
    const { span, reveal: id } = event.target.closest("[data-span], [data-reveal]")?.dataset ?? {};
    if (span) {
      trainwright.setQuery({ span, zoom: "" });
      trainwright.refresh();
    } else if (id) {
      if (document.getElementById(id)) event.preventDefault();
      wanted = id;
      reveal();
    }
  });
})();
