// The New run form's contents: read from Gradio's controls, put into them, and kept in the browser.
// Each tab has its own copy, and a new tab takes the one that was last edited.
(() => {
  const same = (one, other) => JSON.stringify(one ?? "") === JSON.stringify(other ?? "");
  let trigger;
  let connected;
  const connection = new Promise((resolve) => (connected = resolve));
  let fields; // By name, in the order of Gradio's controls.
  let names;
  let key; // Of the workspace, since consoles of several may take turns on one port.

  // Gradio's events are the only way to its controls, of which a folded group has drawn none. One goes at a time.
  let line = connection;
  let finish;
  let updates;
  function inTurn(event, sent) {
    const fire = (resolve) => {
      [finish, updates] = [resolve, sent];
      trigger(event);
    };
    return (line = line.then(() => new Promise(fire)));
  }

  const read = () => inTurn("select");

  // Each is `{value}`, `{visible}` or `{choices}`, by name. The table of sources is `table`.
  function write(changes) {
    if (!Object.keys(changes).length) return;
    return inTurn("apply", [...names, "table"].map((name) => ({ __type__: "update", ...changes[name] })));
  }

  const differing = (one, other) => names.filter((name) => !same(one[name], other[name]));
  const unmet = (table, values) => Object.keys(table).filter((other) => ![values[other]].flat().some((each) => table[other].includes(each)));
  // The switches that hide a field, by the way to it that needs the fewest.
  const hiddenBy = (name, values) => fields[name].conditions.map((table) => unmet(table, values)).sort((one, other) => one.length - other.length)[0];
  const applies = (name, values) => hiddenBy(name, values)?.length === 0;

  // A secret is kept only while it is the console's own stand-in for a cloned run's.
  const standIns = new Set();
  const isTypedSecret = (name, value) => Boolean(fields[name]?.secret && value) && !standIns.has(value);
  const withoutSecrets = (values) => Object.fromEntries(Object.entries(values).filter(([name, value]) => !isTypedSecret(name, value)));

  function load(storage) {
    try {
      return JSON.parse(storage.getItem(key));
    } catch {
      return null;
    }
  }

  // `lacking` names the secrets that an earlier visit did not keep, and that have not been typed again.
  function save(storages, form, notices, lacking) {
    const values = withoutSecrets(form.values);
    const withheld = [...differing(values, form.values), ...lacking];
    const undoable = notices.map(({ undo, ...notice }) => ({ ...notice, undo: undo && { ...undo, values: withoutSecrets(undo.values) } }));
    for (const storage of storages) {
      try {
        storage.setItem(key, JSON.stringify({ ...form, values, withheld, notices: storage === sessionStorage ? undoable : [] }));
      } catch {
        trainwright.toast("This browser has no room to keep the form, so a reload would lose it.");
      }
    }
  }

  // An earlier release kept some of the secrets.
  function scrub(storage) {
    const kept = load(storage);
    const typed = names.filter((name) => fields[name].secret && kept?.values?.[name] && !/… \(as in /.test(kept.values[name]));
    if (!typed.length) return;
    for (const name of typed) kept.values[name] = "";
    storage.setItem(key, JSON.stringify({ ...kept, withheld: typed }));
  }

  trainwright.draft = {
    same, read, write, differing, applies, hiddenBy, load, save,
    connect(given) {
      trigger = given;
      connected();
    },
    give: (values) => finish(Object.fromEntries(names.map((name, index) => [name, values[index]]))),
    take: () => updates,
    taken: () => finish(),
    send: (event, data) => trigger(event, data),
    trust: (values) => names.forEach((name) => fields[name].secret && standIns.add(values[name])),
    describe(description) {
      ({ fields } = description);
      names = Object.keys(fields);
      key = `trainwright form ${description.workspace}`;
      [sessionStorage, localStorage].forEach(scrub);
      return key;
    },
  };
})();
