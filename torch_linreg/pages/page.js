// What both pages start with.

const $ = (id) => document.getElementById(id);
const DATA = JSON.parse($("data").textContent);

// Paper is laid out with no time to draw again, so each picture scales to the room it gets.
addEventListener("beforeprint", () => {
  for (const svg of document.querySelectorAll(".main-svg")) {
    svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
  }
});
addEventListener("afterprint", () => {
  for (const svg of document.querySelectorAll(".main-svg")) svg.removeAttribute("viewBox");
});
