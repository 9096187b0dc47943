// Draws the report from the JSON in #runs. Anyone's text enters the page as a text node only.
(() => {
  "use strict";
  const runs = JSON.parse(document.getElementById("runs").textContent);
  const several = runs.length > 1;
  const offline = runs.every((run) => run.offline);
  const COLOURS = ["#2f6fde", "#e0701a", "#1f9d6b", "#a550c9", "#cf3f5b", "#7d8794"];
  const TITLES = {
    loss: "Loss",
    ranking_accuracy: "Better completion ranked higher",
    reward: "Reward",
    "pass@1": "Passed",
    flat_groups: "Zero-variance groups",
    length: "Tokens per completion",
    truncated: "Truncated completions",
    turns: "Turns per episode",
    tool_calls: "Tool calls per episode",
    tool_failures: "Failed calls per episode",
    out_of_turns: "Episodes out of turns",
    entropy: "Entropy",
    grad_norm: "Gradient norm",
    kl: "KL to the reference",
    clip_ratio: "Clipped tokens",
    repetition: "Repetition",
    text_loss: "Loss on general text",
    seconds: "Seconds per step",
  };

  function make(spec, ...children) {
    const [tag, ...classes] = spec.split(".");
    const node = document.createElement(tag);
    node.classList.add(...classes);
    node.append(...children.flat().filter((child) => child !== null && child !== false));
    return node;
  }

  const number = (value) => (value == null ? "none" : String(+value.toPrecision(3)));
  const cell = (content) => (content.tagName === "TD" ? content : make("td", content));

  function table(headings, rows, spec = "table.rows") {
    const heading = make("tr", headings.map((text) => make("th.number", text)));
    return make(spec, heading, rows.map((row) => make("tr", row.map(cell))));
  }

  function duration(seconds) {
    if (seconds < 120) return `${Math.round(seconds)} s`;
    return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${number(seconds / 3600)} h`;
  }

  function verdict(run) {
    const found = run.findings.length;
    const findings = found ? `${found} finding${found > 1 ? "s" : ""}` : "no findings";
    const facts = [
      run.model,
      `${run.status}, step ${run.step} of ${run.steps}`,
      duration(run.seconds),
      run.diagnosed ? findings : "not diagnosed",
    ];
    const text = (several ? `${run.name}: ` : "") + run.verdict.text;
    return [
      make(
        `div.card.verdict.${run.verdict.outcome}`,
        [text, ...run.details].map((sentence) => make("p", sentence)),
        make("p.soft", facts.join(" · ")),
      ),
      ...run.findings.map((finding) =>
        make(
          "div.card.finding",
          make("p", make("strong", `Step ${finding.step}. ${finding.seen}`)),
          make("p", `Likely cause: ${finding.cause}`),
          make("p", `Fix: ${finding.fix}`),
        ),
      ),
    ];
  }

  const grouped = (items, keyOf) =>
    [...new Set(items.map(keyOf))].map((key) => items.filter((item) => keyOf(item) === key));

  // The lines for one metric: each run's training curve, and its held-out one with the interval.
  // A score has a line for each stretch of the run that has a baseline of its own.
  function linesOf(key) {
    const held = !["seconds", "flat_groups"].includes(key);
    return runs.flatMap((run, n) => {
      const prefix = several ? `${run.name} ` : "";
      const colour = (offset) => COLOURS[(several ? n : offset) % COLOURS.length];
      const stretches = (label, name, options) => {
        const found = run.scores.filter((stretch) => stretch.curves[name]);
        return found.map(({ scale, steps, curves }, index) => ({
          label: prefix + label + (found.length > 1 ? `, steps ${steps.join(" to ")}` : ""),
          curve: curves[name],
          scale: run.curves[key] ? undefined : scale,
          earlier: index < found.length - 1 ? `${n} ${index}` : "",
          ...options(curves),
        }));
      };
      const band = (curves) => ["high", "low"].map((end) => curves[`eval/${end}/${key}`]);
      return [
        ...(run.curves[key] ? [{ label: `${prefix}training`, curve: run.curves[key], colour: colour(0) }] : []),
        ...stretches("training", key === "pass@1" ? "passed" : key, () => ({ colour: colour(0) })),
        ...stretches("held out", held && `eval/${key}`, (curves) => ({ colour: colour(1), band: band(curves) })),
        ...stretches("by length alone", key === "ranking_accuracy" && "eval/length_accuracy", () => ({ colour: COLOURS[5] })),
      ];
    });
  }

  // One chart, unless two of its scores mean different things.
  function apart(lines) {
    const scores = lines.filter((line) => line.scale);
    const charts = grouped(scores, (line) => line.scale + line.earlier);
    const kinds = grouped(scores, (line) => line.scale.split(" ")[0]);
    return charts.length > kinds.length ? charts : [lines];
  }

  function draw(box, lines) {
    const series = [{ label: "step" }];
    const curves = [];
    const bands = [];
    const add = (curve, options) => {
      curves.push(curve);
      series.push({ spanGaps: true, value: (_, value) => (value == null ? "" : number(value)), ...options });
    };
    for (const { label, curve, colour, band } of lines) {
      const points = { show: band ? curve[0].length < 30 : curve[0].length < 3, size: 6, fill: colour };
      add(curve, { label, stroke: colour, width: band ? 2 : 1.5, dash: band && several ? [6, 4] : undefined, points });
      if (band && band.every(Boolean)) {
        band.forEach((end) => add(end, { class: "band", stroke: "transparent", points: { show: false } }));
        bands.push({ series: [series.length - 2, series.length - 1], fill: `${colour}26` });
      }
    }
    const style = getComputedStyle(document.documentElement);
    const grid = { stroke: style.getPropertyValue("--line"), width: 1 };
    const axis = { stroke: style.getPropertyValue("--soft"), grid, ticks: grid };
    const steps = [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
    const size = () => ({ width: box.clientWidth, height: 170 });
    const options = {
      ...size(),
      series,
      bands,
      scales: { x: { time: false } },
      axes: [
        { ...axis, size: 30, incrs: steps },
        { ...axis, size: 56, values: (_, ticks) => ticks.map((tick) => String(+tick.toPrecision(5))) },
      ],
    };
    const plot = new uPlot(options, uPlot.join(curves), box);
    box.querySelectorAll(".band").forEach((row) => (row.style.display = "none"));
    addEventListener("resize", () => plot.setSize(size()));
  }

  function charts(main) {
    const keys = runs.flatMap((run) => run.scores.flatMap((stretch) => Object.keys(stretch.curves)));
    const own = (prefix) => [...new Set(keys.filter((key) => key.startsWith(prefix)))];
    const rewards = own("rewards/").length > 1 ? own("rewards/") : [];
    const sources = own("sources/").filter((key) => key.endsWith("/reward"));
    const left = offline ? ["reward", "length", "truncated"] : runs.some((run) => run.supervised) ? [] : ["loss"];
    const [first, ...rest] = Object.keys(TITLES).filter((key) => !left.includes(key) && linesOf(key).length);
    const grid = make("div.charts");
    if (first) main.append(make("h2", "Curves"), grid);
    for (const key of first ? [first, ...rewards, ...sources, ...rest, ...own("logged/")] : []) {
      for (const lines of apart(linesOf(key))) {
        const box = make("div");
        grid.append(make("div.card", make("h3", TITLES[key] ?? key), box));
        draw(box, lines);
      }
    }
  }

  // A card that shows one of `items` at a time.
  function browser(id, items, label, show, start = 0) {
    const select = make("select", items.map((item, n) => make("option", label(item, n))));
    select.setAttribute("aria-label", "Choose a prompt");
    const shown = make("div");
    const go = (index) => {
      select.selectedIndex = (index + items.length) % items.length;
      shown.replaceChildren(...show(items[select.selectedIndex], select.selectedIndex));
      // The question is at the end, after any instructions and examples.
      requestAnimationFrame(() => shown.querySelector(".prompt").scrollTo(0, 1e9));
    };
    const button = (text, by) => Object.assign(make("button", text), { onclick: () => go(select.selectedIndex + by) });
    select.onchange = () => go(select.selectedIndex);
    go(start);
    const card = make("div.card", make("div.controls", button("Previous", -1), button("Next", 1), select), shown);
    return Object.assign(card, { id });
  }

  const ending = (prompt) => prompt.replace(/\s+/g, " ").slice(-90);

  // A text's pieces, with a thumbnail for each image that it names.
  function pictured(text) {
    return text.split(/(⟦image [0-9a-f]{16}⟧)/).map((piece) => {
      const src = piece.startsWith("⟦") && runs.map((run) => run.thumbnails[piece.slice(7, -1)]).find(Boolean);
      return typeof src === "string" ? Object.assign(make("img"), { src, alt: piece, title: piece }) : piece;
    });
  }

  // A completion's text, or an episode turn by turn.
  function written({ text, turns }) {
    if (!turns) return make("pre", text);
    const turn = ([kind, speaker, said]) => make(`div.turn.${kind}`, make("span.soft", speaker), make("pre", pictured(said)));
    return make("div.episode", turns.map(turn));
  }

  const howItEnded = (completion) => completion.ending || (completion.truncated && "cut off");

  function answer(kind, completion) {
    if (!completion) return "";
    const notes = [kind, `score ${number(completion.score)}`, howItEnded(completion)];
    return make("td", make("p.soft", notes.filter(Boolean).join(" · ")), written(completion));
  }

  function heldOut(main) {
    const sides = runs.flatMap((run) =>
      run.evaluations
        .slice(several ? -1 : 0)
        .map((side) => ({ ...side, title: `${several ? `${run.name}, s` : "S"}tep ${side.step}` })),
    );
    if (sides.length) main.append(make("h2", several ? "Held out" : "Before and after"));
    grouped(sides, (side) => side.scale).forEach((same, n) => sideBySide(main, same, `held-out${n || ""}`));
  }

  function sideBySide(main, sides, id) {
    const titles = sides.map((side) => side.title);
    const names = [...new Set(sides.flatMap((side) => Object.keys(side.measures)))];
    const rows = names.map((name) => [name, ...sides.map((side) => side.measures[name] ?? "")]);
    main.append(make("div.card", table(["Held out, with 95% intervals", ...titles], rows, "table.rows.equal")));
    const show = ({ prompt }, index) => {
      const same = (group) => group?.prompt === prompt;
      const groups = sides.map((side) => (same(side.groups[index]) ? side.groups[index] : side.groups.find(same)));
      const count = Math.max(...groups.map((group) => group?.completions.length ?? 0));
      const answers = Array.from({ length: count }, (_, n) =>
        groups.map((group) => answer("sampled", group?.completions[n])),
      );
      if (groups.some((group) => group?.greedy)) answers.unshift(groups.map((group) => answer("greedy", group?.greedy)));
      return [make("pre.prompt", pictured(prompt)), table(titles, answers, "table.rows.equal")];
    };
    if (!offline && sides[0].groups.length) {
      main.append(browser(id, sides[0].groups, (group, n) => `${n + 1}. ${ending(group.prompt)}`, show));
    }
  }

  function trainingGroups(main) {
    const groups = runs.flatMap((run) => run.groups.map((group) => ({ ...group, run: run.name, supervised: run.supervised })));
    if (!groups.length) return;
    const label = (group) =>
      `${several ? `${group.run}, s` : "S"}tep ${group.step}${group.supervised ? "" : ` · mean ${number(group.mean)}`} · ${ending(group.prompt)}`;
    const show = (group) => {
      if (group.supervised) return [make("pre.prompt", pictured(group.prompt)), written(group.completions[0])];
      const names = Object.keys(group.completions[0].rewards);
      const rows = [...group.completions]
        .sort((a, b) => b.advantage - a.advantage)
        .map((each) => [
          make(`td.number.${each.advantage > 0 ? "up" : each.advantage < 0 ? "down" : "level"}`, number(each.advantage)),
          ...[each.score, ...names.map((name) => each.rewards[name])].map((value) => make("td.number", number(value))),
          make("td", written(each), howItEnded(each) && make("p.soft", howItEnded(each))),
        ]);
      const more = group.size > rows.length ? `The first ${rows.length} of ${group.size} completions.` : "";
      return [
        make("pre.prompt", pictured(group.prompt)),
        table(["Advantage", "Score", ...names, "Completion"], rows),
        make("p.soft", more),
      ];
    };
    main.append(
      make("h2", runs.every((run) => run.supervised) ? "Training examples" : "Training groups"),
      make("p.soft", "A selection from across the run. All that were logged are in completions.jsonl."),
      browser("groups", groups, label, show),
    );
  }

  function unsolved(main) {
    for (const { name, unsolved: { rows, count } } of runs.filter((run) => run.unsolved.count)) {
      const shown = rows.map(([place, groups, row, answer]) => [place, `${groups}`, make("td", make("pre", row)), make("td", make("pre", answer))]);
      const more = count > rows.length ? ` These are ${rows.length} of the ${count} in unsolved.jsonl.` : "";
      main.append(
        make("h2", several ? `Never solved in ${name}` : "Never solved"),
        make("p.soft", `No completion for these prompts has passed. Look for a wrong gold answer.${more}`),
        make("div.card.unsolved", table(["Place", "Groups", "Row", "The commonest answer ends"], shown)),
      );
    }
  }

  function paired(main) {
    for (const { text, rows, caveat } of JSON.parse(document.getElementById("paired").textContent)) {
      const measures = rows.length ? [table(rows[0], rows.slice(1)), make("p.soft", caveat)] : [];
      main.append(make("div.card.paired", make("p", text), ...measures));
    }
  }

  function settings(main) {
    const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
    const rows = keys.map((key) => [key, ...runs.map((run) => run.settings[key] ?? "unset")]);
    const headings = ["Key", ...runs.map((run) => run.name)];
    const differing = rows.filter(([key, ...values]) => key !== "output" && new Set(values).size > 1);
    main.append(make("h2", several ? "Where the configs differ" : "Config"));
    if (several) main.append(make("div.card", differing.length ? table(headings, differing) : "Nowhere."));
    main.append(make("details.card", make("summary", "Every key"), table(headings, rows)));
  }

  const main = document.querySelector("main");
  main.append(make("h1", runs.map((run) => run.name).join(" and ")), ...runs.flatMap(verdict));
  if (main.dataset.notice) main.append(make("div.card.notice", make("p", main.dataset.notice)));
  for (const section of [paired, charts, heldOut, trainingGroups, unsolved, settings]) section(main);
})();
