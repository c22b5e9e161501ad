// The browser's part of the Evaluate form, which `pages/evaluation/form.py` calls, and of an evaluation's page.
(() => {
  const update = (changes) => ({ __type__: "update", ...changes });
  const drawn = () => new Promise((done) => document.addEventListener("tw-drawn", done, { once: true }));

  // Quotes, escapes and YAML's tags could all spell a FILE.py:FUNCTION.
  const mayNameCode = (settings) => settings.replace(/["'\\]/g, "").includes("grpo.rewards") && /\.py|[\\!]/.test(settings.replace(/["']/g, ""));

  // Offers the metrics that suit the model. A link may fill in fields: once, so that a reload keeps what was typed since.
  // One that names the model or its data is a whole question, and empties the other fields.
  async function linkedEvaluation(names) {
    while (!document.getElementById("evaluate-switch")) await drawn();
    const query = new URLSearchParams(location.search);
    if (mayNameCode(query.get("overrides") ?? "")) {
      trainwright.toast(`A link never brings in a reward's code, so its other settings were left out:\n${query.get("overrides").slice(0, 300)}`);
      query.set("overrides", "");
    }
    const isWhole = query.has("target") || query.has("data");
    const choices = JSON.parse(document.getElementById("evaluate-switch").dataset.metrics).map((name) => [name, name]);
    trainwright.setQuery(Object.fromEntries(names.map((name) => [name, ""])));
    return names.map((name) => {
      const value = name === "metrics" ? query.getAll(name) : (query.get(name) ?? "");
      return update({ ...((isWhole || query.has(name)) && { value }), ...(name === "metrics" && { choices }) });
    });
  }

  function followEvaluation(answer) {
    const link = new DOMParser().parseFromString(answer, "text/html").querySelector("[data-follow]");
    if (link) location.href = new URL(link.getAttribute("href"), document.baseURI);
  }

  // The rows lie below the scores, and their pager below them.
  document.addEventListener("click", ({ target }) => {
    if (!target.closest("[data-to-rows], #rows.card:has(#row-filters) .pager button")) return;
    document.getElementById("rows").scrollIntoView();
    document.getElementById("rows").focus({ preventScroll: true });
  });

  Object.assign(trainwright, { linkedEvaluation, followEvaluation });
})();
