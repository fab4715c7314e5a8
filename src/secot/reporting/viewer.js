// The viewer: choosing a sample, and playing its frames. viewer.py describes the data.

function unpacked(answer) {
  const nodes = answer.nodes.map(([state, action, parent, fate, listed, expanded, dropped, cell]) =>
    ({ state, action, parent, fate, listed, expanded, dropped, cell }));
  const frames = answer.frames.map(([kind, step, start, end, node, path]) => ({ kind, step, start, end, node, path }));
  // Python counts characters, and a JavaScript string counts halves of some.
  return { ...answer, nodes, frames, characters: Array.from(answer.text) };
}

function mistakeFrame({ mistake, frames }) {
  const index = frames.findIndex(frame => frame.end > mistake.span[0]);
  return index < 0 ? frames.length - 1 : index;
}

// The search after a frame, as `Replay.after` gives it.
function momentOf(answer, index) {
  const frame = answer.frames[index], byNow = event => event != null && event <= index;
  const states = answer.nodes.map(node => {
    if (!byNow(node.listed)) return "later";
    if (byNow(node.expanded) || node.fate === "goal") return "explored";
    if (node.fate === "dead") return "dead";
    return node.fate === "live" && !byNow(node.dropped) ? "frontier" : "left";
  });
  const goal = answer.nodes.findIndex(node => node.fate === "goal" && byNow(node.listed));
  const lastExpanded = answer.frames.findLast((each, at) => at <= index && each.node != null)?.node;
  const path = [];
  for (let n = goal < 0 ? lastExpanded : goal; n != null; n = answer.nodes[n].parent) path.unshift(n);
  return { frame, states, path, mistaken: Boolean(answer.mistake) && index >= mistakeFrame(answer) };
}

function statusOf(answer, { frame, states }) {
  if (!frame) return "";
  const count = state => states.filter(each => each === state).length;
  const event = { backtrack: "retraces the path", answer: "gives the answer" }[frame.kind]
    ?? `expands ${answer.nodes[frame.node].state || "the start"}`;
  return `Step ${frame.step}: ${event}. ${count("explored")} explored, ${count("frontier")} in the frontier.`;
}

function showTrace(trace, answer, frame) {
  const length = answer.characters.length, now = frame ? [frame.start, frame.end] : [length, length];
  const wrong = answer.mistake?.span ?? [];
  const cuts = [...new Set([0, length, ...now, ...wrong])].sort((a, b) => a - b);
  const spans = cuts.flatMap((start, n) => {
    const marker = start === wrong[0] && start === wrong[1] ? [html("span", "wrong")] : [];
    if (start === length) return marker;
    const time = start >= now[1] ? "later" : start >= now[0] ? "now" : "";
    const isWrong = start >= wrong[0] && start < wrong[1];
    return [...marker, html("span", isWrong ? `${time} wrong` : time, answer.characters.slice(start, cuts[n + 1]).join(""))];
  });
  trace.replaceChildren(...spans);
  const focus = trace.querySelector(".now.wrong") ?? trace.querySelector(".now") ?? trace.querySelector(".wrong");
  if (focus) trace.scrollTop = focus.offsetTop - trace.clientHeight / 3;
}

function addPlayer(parent, label, problem, packed) {
  const answer = unpacked(packed), { mistake, frames } = answer, last = frames.length - 1;
  const player = document.getElementById("player").content.firstElementChild.cloneNode(true);
  const part = selector => player.querySelector(selector);
  const picture = problem.grid ? gridPicture(problem.grid, answer) : treePicture(answer);
  const slider = part("input"), play = part("[name=play]");
  let index, timer;

  const verdict = html("span", answer.correct ? "flag good" : "flag bad", answer.correct ? "solved" : "failed");
  part(".verdict").append(html("b", "", label), ` on ${problem.name}: `, verdict, answer.correct ? "" : `, ${answer.verdict}`);
  if (mistake)
    part(".mistake").append(`First mistake${mistake.step ? `, at step ${mistake.step}` : ""}: `,
      html("b", "", mistake.kind), mistake.detail ? `; ${mistake.detail}` : "");
  part(".facts").append(answer.facts);
  part(".picture").append(picture.element);
  part(".key").append(...picture.key);
  part(".controls").hidden = last < 1;
  part("[name=mistake]").hidden = !mistake;
  slider.max = last;
  parent.append(player);

  function show(wanted) {
    slider.value = index = Math.min(Math.max(wanted, 0), last);
    const moment = momentOf(answer, index);
    picture.show(moment);
    showTrace(part(".trace"), answer, moment.frame);
    part(".status").textContent = statusOf(answer, moment);
  }
  function stopAt(wanted) {
    clearInterval(timer);
    timer = null;
    play.textContent = "Play";
    show(wanted);
  }
  play.onclick = () => {
    if (timer) return stopAt(index);
    show(index === last ? 0 : index);
    play.textContent = "Pause";
    const pause = Math.min(Math.max(10000 / frames.length, 60), 600);
    timer = setInterval(() => (index + 1 < last && player.isConnected ? show(index + 1) : stopAt(last)), pause);
  };
  slider.oninput = () => stopAt(Number(slider.value));
  part("[name=back]").onclick = () => stopAt(index - 1);
  part("[name=forward]").onclick = () => stopAt(index + 1);
  part("[name=mistake]").onclick = () => stopAt(mistakeFrame(answer));
  return () => stopAt(mistake && !answer.correct ? mistakeFrame(answer) : last);
}

function setUpViewer(viewer) {
  const { methods, problems } = JSON.parse(viewer.querySelector("script").textContent);
  const [method, outcome, problem, other] = viewer.querySelectorAll("select");
  const players = viewer.querySelector(".players");

  // A choice is kept while it is on offer, and nothing is offered that has no sample.
  function offer(select, options) {
    const kept = select.value;
    select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
    if (options.some(([value]) => String(value) === kept)) select.value = kept;
  }
  const outcomesOf = answer => [
    "all", answer.correct ? "solved" : "failed", ...(answer.mistake ? [`mistake: ${answer.mistake.kind}`] : []),
  ];
  const sign = answer => (answer.correct ? "\u2713" : "\u2717");

  function update() {
    const own = each => each.answers[method.value], counts = new Map([["all", 0], ["solved", 0], ["failed", 0]]);
    for (const name of problems.map(own).flatMap(outcomesOf)) counts.set(name, (counts.get(name) ?? 0) + 1);
    offer(outcome, [...counts].filter(([, count]) => count).map(([name, count]) => [name, `${name} (${count})`]));
    offer(problem, problems.flatMap((each, n) =>
      (outcomesOf(own(each)).includes(outcome.value) ? [[n, `${sign(own(each))} ${each.name}`]] : [])));
    const chosen = problems[problem.value];
    const others = methods.map((label, n) => [n, `${sign(chosen.answers[n])} ${label}`]);
    offer(other, [["", "no other method"], ...others.filter((_, n) => n !== method.selectedIndex)]);

    viewer.querySelector(".statement").textContent = chosen.statement;
    players.replaceChildren();
    const shown = [method.value, other.value].filter(Boolean);
    // Players start only once all are laid out, since each scrolls to its frame.
    for (const start of shown.map(n => addPlayer(players, methods[n], chosen, chosen.answers[n]))) start();
  }
  offer(method, [...methods.entries()]);
  other.parentNode.hidden = methods.length < 2;
  viewer.querySelector(".prompt").open = !problems[0].grid;
  viewer.querySelector(".choices").addEventListener("change", update);
  update();
}

document.querySelectorAll(".viewer").forEach(setUpViewer);
for (const holder of document.querySelectorAll("[data-grid]"))
  holder.append(gridPicture(JSON.parse(holder.dataset.grid), { nodes: [] }).element);

addEventListener("beforeprint", () => {
  const closed = document.querySelectorAll(".more:not([open])");
  for (const each of closed) each.open = true;
  addEventListener("afterprint", () => closed.forEach(each => (each.open = false)), { once: true });
});
