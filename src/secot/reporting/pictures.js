// A search as a grid or as a tree. Each has an element, a key, and `show`, which draws a moment of
// the search: see `momentOf` in viewer.js. Text from models and users is only ever set as text.

function html(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const square = (x, y) => `M${x} ${y}h1v1h-1z`;
const cross = (x, y) => `M${x + 0.33} ${y + 0.33}l.34 .34m0 -.34l-.34 .34`;

function keyEntry(label, className) {
  const shape = { route: "M0 .5h1", cross: "M.2 .2l.6 .6m0 -.6l-.6 .6" }[className] ?? square(0, 0);
  const sample = svg("svg", { viewBox: "-.1 -.1 1.2 1.2" }, svg("path", { class: className, d: shape }));
  return html("span", "", sample, label);
}

function searchKey(answer) {
  return [
    keyEntry("explored", "cell explored"),
    keyEntry("frontier", "cell frontier"),
    keyEntry("being expanded", "outline"),
    keyEntry("path", "route"),
    ...(answer.mistake ? [keyEntry("first mistake", "outline wrong")] : []),
  ];
}

function gridPicture(grid, answer) {
  const width = grid.kinds[0].length, height = grid.kinds.length, kinds = grid.kinds.flat();
  const place = cell => [cell % width, Math.floor(cell / width)];
  const shapes = (cells, shape = square) => cells.filter(c => c != null).map(c => shape(...place(c))).join("");
  const cellsOf = kind => kinds.flatMap((each, cell) => (each === kind ? [cell] : []));
  const layer = (className, d = "") => svg("path", { class: className, d });

  const side = Math.max(width, height, 7), font = side / (side > 12 ? 30 : 20), every = Math.ceil(side / 12);
  const label = (text, x, y) => svg("text", { x, y, "font-size": font }, text);
  const axes = [
    ...grid.columns.map((text, x) => (x % every ? "" : label(text, x + 0.5, height + font))),
    ...grid.rows.map((text, y) => ((height - 1 - y) % every ? "" : label(text, -font * 1.1, y + 0.5))),
  ];
  const ends = [["start", "S"], ["goal", "G"]].flatMap(([kind, letter]) =>
    cellsOf(kind).map(place).map(([x, y]) =>
      svg("g", { class: "end" },
        svg("circle", { cx: x + 0.5, cy: y + 0.5, r: 0.44 }),
        svg("text", { x: x + 0.5, y: y + 0.5, "font-size": 0.62 }, letter))));

  const [explored, frontier] = [layer("cell explored"), layer("cell frontier")];
  const [dead, route] = [layer("cross"), layer("route")];
  const [current, wrong, due] = [layer("outline"), layer("outline wrong"), layer("outline due")];
  const box = [-2.2 * font, -0.2, width + 2.2 * font + 0.2, height + 2 * font + 0.2];
  const element = svg("svg", { viewBox: box.join(" "), role: "img", "aria-label": "The grid" },
    layer("cell", shapes([...kinds.keys()])), explored, frontier,
    layer("cell wall", shapes(cellsOf("wall"))), layer("cell pit", shapes(cellsOf("pit"))),
    dead, route, ...ends, current, due, wrong, ...axes);
  element.style.maxWidth = `${box[2] * 56}px`;

  function show(moment) {
    const cells = state => answer.nodes.filter((_, n) => moment.states[n] === state).map(node => node.cell);
    const path = moment.frame?.path.length ? moment.frame.path : moment.path.map(n => answer.nodes[n].cell);
    const centres = path.filter(cell => cell != null).map(cell => place(cell).map(v => v + 0.5).join(" "));
    explored.setAttribute("d", shapes(cells("explored")));
    frontier.setAttribute("d", shapes(cells("frontier")));
    dead.setAttribute("d", shapes(cells("dead"), cross));
    route.setAttribute("d", centres.length ? `M${centres.join("L")}` : "");
    current.setAttribute("d", shapes([answer.nodes[moment.frame?.node]?.cell]));
    wrong.setAttribute("d", shapes(moment.mistaken ? [answer.mistake.cell] : []));
    due.setAttribute("d", shapes(moment.mistaken ? [answer.mistake.due] : []));
  }
  const key = [
    html("span", "", "S start"), html("span", "", "G goal"),
    keyEntry("wall", "cell wall"), keyEntry("pit", "cell pit"), keyEntry("dead end", "cross"),
    ...searchKey(answer),
    ...(answer.mistake?.due != null ? [keyEntry("was due", "outline due")] : []),
  ];
  return { element, key, show };
}

function treePicture(answer) {
  const depths = [], rows = [];
  const boxes = answer.nodes.map((node, n) => {
    depths[n] = node.parent == null ? 0 : depths[node.parent] + 1;
    const action = node.action && node.action !== node.state ? html("small", "", node.action) : "";
    const box = html("span", "node", action, node.state || "start");
    (rows[depths[n]] ??= html("div", "depth")).append(box);
    return box;
  });
  // A row with many branches wraps, and then only the edges that lead further can be told apart.
  const edges = answer.nodes.map((node, n) => {
    const leadsOn = node.expanded != null || node.fate === "goal";
    return node.parent != null && (leadsOn || rows[depths[n]].childElementCount <= 9) ? svg("line", {}) : null;
  });
  const element = html("div", "tree", svg("svg", { width: 1, height: 1 }, ...edges.filter(Boolean)), ...rows);
  if (!rows.length) element.append(html("p", "note", "This reply has no steps that can be drawn."));

  function placeEdges() {
    const sides = boxes.map(box => [box.offsetLeft + box.offsetWidth / 2, box.offsetTop, box.offsetTop + box.offsetHeight]);
    edges.forEach((edge, n) => {
      if (!edge) return;
      const [x1, , y1] = sides[answer.nodes[n].parent], [x2, y2] = sides[n];
      for (const [name, value] of Object.entries({ x1, y1, x2, y2 })) edge.setAttribute(name, value);
    });
  }
  new ResizeObserver(placeEdges).observe(element);

  function show(moment) {
    const path = new Set(moment.path);
    const wrong = moment.mistaken ? answer.mistake.node : null;
    boxes.forEach((box, n) => {
      const classes = [moment.states[n], path.has(n) && "path", n === moment.frame?.node && "current", n === wrong && "wrong"];
      box.className = ["node", ...classes.filter(Boolean)].join(" ");
      edges[n]?.setAttribute("class", moment.states[n] === "later" ? "later" : path.has(n) ? "path" : "");
    });
    const focus = boxes[moment.frame?.node ?? moment.path.at(-1)];
    if (focus) element.scrollTop = focus.offsetTop - element.clientHeight / 2;
  }
  const key = [...searchKey(answer), keyEntry("repeated or dropped", "cell"), html("span", "node dead", "dead end")];
  return { element, key: rows.length ? key : [], show };
}
