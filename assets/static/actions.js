// The one-click buttons of the live pages. Each sends one request to the HTTP API, and shows the answer as text.
(() => {
  const NO_ANSWER = "The console did not respond. Try again once it is back.";
  const CARRIED = "trainwright toast";

  let toastTimer;
  function toast(text, seconds = 8) {
    // Advice for the command line is of no use on a page.
    const setUp = "Press “Set up llama.cpp” in the export form, under GGUF";
    const words = text.replace(/ See `trainwright \w+`\./g, "").replace(/Run `(make|trainwright) llama-cpp`/, setUp);
    trainwright.float("tw-toast", words).setAttribute("role", "status");
    clearTimeout(toastTimer);
    if (seconds) toastTimer = setTimeout(() => trainwright.float("tw-toast", ""), 1000 * seconds);
  }

  const explained = ({ key, message }) => (key ? `${key}: ` : "") + message;

  // The answer; or `refusals`, which are sentences.
  async function send(address, method, body) {
    try {
      const json = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
      const response = await fetch(address, { method, ...json });
      const answer = response.status === 204 ? {} : await response.json();
      return response.ok ? answer : { refusals: answer.errors.map(explained) };
    } catch {
      return { refusals: [NO_ANSWER] };
    }
  }

  // As `units.size` words it.
  function size(amount, [unit, ...larger] = ["B", "KiB", "MiB", "GiB", "TiB"]) {
    if (amount >= 1000 && larger.length) return size(amount / 1024, larger);
    return `${amount.toFixed(amount < 100 && unit !== "B" ? 1 : 0)} ${unit}`;
  }

  // What to say of an answer.
  function outcome(answer, done) {
    if (answer.headline) return [answer.headline, ...answer.problems].join("\n");
    if (!("freed_bytes" in answer) || (!answer.removed && !answer.groups)) return done;
    const removed = answer.runs?.filter((run) => run.removed).length;
    const freed = removed ? `Removed ${removed.toLocaleString("en")} run${removed > 1 ? "s" : ""}, which freed` : "Freed";
    return [`${freed} ${size(answer.freed_bytes)}.`, ...(answer.problems ?? []).map(explained)].join("\n");
  }

  const inFlight = new Set();
  const taskOf = ({ dataset: { method = "POST", post, body } }) => [method, post, body].join();

  // Returns the answer, if the button was heeded.
  async function press(button) {
    const { post, method = "POST", body, confirm: question, busy = "Working…", done = "" } = button.dataset;
    const asked = taskOf(button);
    if (inFlight.has(asked) || (question && !confirm(question))) return;
    inFlight.add(asked);
    toast(busy, 0);
    const answer = await send(post, method, body && JSON.parse(body));
    inFlight.delete(asked);
    if (answer.refusals) return void toast(answer.refusals.join("\n"));
    toast(outcome(answer, done));
    return answer;
  }

  // The second click of a double click would land on whatever has taken the first one's place. See also steady.js.
  function holdBack(event) {
    const button = event.target.closest(".tw :is(button[data-post], [data-writes])");
    if (!button) return;
    const readOnly = "writes" in button.dataset && document.getElementById("read-only")?.dataset.cause;
    if (readOnly) toast(readOnly);
    if (!readOnly && event.detail < 2 && !button.hasAttribute("aria-disabled")) return;
    event.preventDefault();
    event.stopPropagation();
  }
  document.addEventListener("click", holdBack, true);

  // A button that has been answered stays on the page until the redraw.
  let drawing = null;
  document.addEventListener("click", async ({ target }) => {
    const button = target.closest(".live button[data-post]");
    if (!button || taskOf(button) === drawing) return;
    const [asked, then] = [taskOf(button), button.dataset.then]; // A redraw may give the button another task meanwhile.
    const answer = await press(button);
    if (answer && then) {
      sessionStorage.setItem(CARRIED, document.getElementById("tw-toast").textContent);
      return void (location.href = new URL(then, document.baseURI));
    }
    if (answer) document.dispatchEvent(new CustomEvent("tw-pressed", { detail: answer }));
    if (answer) drawing = asked;
    await trainwright.refresh();
    if (drawing === asked) drawing = null;
  });

  // What a button said before it led to this page.
  document.addEventListener("tw-drawn", () => {
    const words = sessionStorage.getItem(CARRIED);
    sessionStorage.removeItem(CARRIED);
    if (words) toast(words);
  }, { once: true });

  Object.assign(trainwright, { press, toast, send });
})();
