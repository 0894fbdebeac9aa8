function highlightSourceWords(article, row) {
  const sourceWords = article.querySelectorAll(".source span");
  for (const word of sourceWords) {
    word.removeAttribute("class");
    word.removeAttribute("style");
  }
  for (const index of JSON.parse(row.dataset.window)) sourceWords[index].classList.add("in-window");
  for (const [index, weight] of JSON.parse(row.dataset.attention)) {
    sourceWords[index].classList.add("attended");
    sourceWords[index].style.setProperty("--weight", Math.sqrt(weight));
  }
  for (const [index, weight] of JSON.parse(row.dataset.pointer)) {
    sourceWords[index].classList.add("pointer-target");
    sourceWords[index].style.setProperty("--pointer", weight);
  }
  article.querySelector(".selected")?.classList.remove("selected");
  row.classList.add("selected");
}

for (const article of document.querySelectorAll("article")) {
  const rows = article.querySelectorAll("tr[data-attention]");
  for (const row of rows) row.onpointerenter = row.onfocus = () => highlightSourceWords(article, row);
  if (rows.length) highlightSourceWords(article, rows[0]);
}
