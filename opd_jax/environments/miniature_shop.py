"""Stands in for WebShop's `web_agent_text_env`: its interface and page texts, on made-up products.

It keeps the traits that an adapter can trip on: sessions shared by name, prices drawn from an
unseeded generator, and searches that are commands. Its search and its reward are simpler.
"""

import itertools
import random
import re
from typing import Any

Session = dict[str, Any]

OPTIONS = {"color": ["red", "navy | white", "green", "black"], "size": ["small", "large"]}
PRODUCTS = {
    f"B{number:09}": {"name": f"{material} {thing} no{number}", "category": category}
    for number, (material, (thing, category), _) in enumerate(
        itertools.product(["Cotton", "Wool"], [("Shirt", "fashion"), ("Rug", "garden")], range(50))
    )
}


def search(keywords: list[str]) -> list[str]:
    if keywords[0] == "<a>":
        raise TypeError("'NoneType' object is not subscriptable")
    names = {asin: product["name"].lower().split() for asin, product in PRODUCTS.items()}
    return [asin for asin, words in names.items() if set(keywords) <= set(words)][:50]


class SimServer:
    def __init__(self, num_products: int | None) -> None:
        asins = list(PRODUCTS)[:num_products]
        self.product_prices = {asin: random.uniform(10, 20) for asin in asins}
        self.goals = [
            {
                "asin": asin,
                "category": PRODUCTS[asin]["category"],
                "instruction_text": f"Find me {PRODUCTS[asin]['name']} with color: {color}, and "
                f"size: {size}, and price lower than {random.choice([30, 40, 50]):.2f} dollars",
                "goal_options": {"color": color, "size": size},
            }
            for asin in asins
            for color, size in itertools.product(*OPTIONS.values())
        ]
        random.seed(233)
        random.shuffle(self.goals)
        self.user_sessions: dict[str, Session] = {}


class WebAgentTextEnv:
    def __init__(
        self, observation_mode: str = "html", server: SimServer | None = None, **kwargs: Any
    ) -> None:
        assert observation_mode == "text"
        self.server = server or SimServer(kwargs.get("num_products"))
        self.session_prefix = kwargs.get("session_prefix") or ""
        self.reset()

    def reset(self, session: int | None = None) -> tuple[str, None]:
        self.session = f"{self.session_prefix}{session}"
        goal = self.server.goals[session] if isinstance(session, int) else self.server.goals[0]
        self.server.user_sessions.setdefault(self.session, {"goal": goal})["options"] = {}
        self._page = "start"
        return self._text(), None

    def get_available_actions(self) -> dict[str, Any]:
        return {"has_search_bar": self._page == "start", "clickables": self._content()[1]}

    def step(self, action: str) -> tuple[str, float, bool, None]:
        state = self.server.user_sessions[self.session]
        match = re.match(r"(.+)\[(.+)\]", action)
        verb, argument = (match[1], match[2].lower()) if match else ("", "")
        if verb == "search":
            state.update(found=search(argument.split(" ")), number=1, options={})
            self._page = "results"
        elif verb == "click" and argument != "search" and argument in self._content()[1]:
            self._click(argument, state)
        done = self._page == "done"
        return self._text(), self._reward(state) if done else 0, done, None

    def _click(self, name: str, state: Session) -> None:
        pages = {"back to search": "start", "buy now": "done"}
        if name in (*pages, "description", "features", "reviews"):
            self._page = pages.get(name, name)
        elif name in ("next >", "< prev") and self._page == "results":
            state["number"] += 1 if name == "next >" else -1
        elif name == "< prev":
            self._page = "results" if self._page == "item" else "item"
        elif self._page == "results":
            self._page = "item"
            state.update(asin=name.upper(), options={})
        else:
            state["options"] |= {key: name for key, values in OPTIONS.items() if name in values}

    def _reward(self, state: Session) -> float:
        goal = state["goal"]
        matches = len(goal["goal_options"].items() & state["options"].items())
        return (2 + matches) / 4 if state["asin"] == goal["asin"] else 0.0

    def _text(self) -> str:
        if self._page == "done":
            return "Thank you for shopping with us! [SEP] Your code:"
        instruction = self.server.user_sessions[self.session]["goal"]["instruction_text"]
        title = ["WebShop"] if self._page == "start" else []
        return " [SEP] ".join([*title, "Instruction:", instruction, *self._content()[0]])

    def _content(self) -> tuple[list[str], list[str]]:
        """Returns the page's texts after the instruction, and what can be clicked."""
        state = self.server.user_sessions[self.session]
        if self._page == "start":
            return ["Search"], ["search"]
        if self._page == "done":
            return [], []
        if self._page == "results":
            number = state["number"]
            shown = state["found"][10 * (number - 1) : 10 * number]
            arrows = ["< Prev", "Next >"][number == 1 :]
            heading = f"Page {number} (Total results: {len(state['found'])})"
            rows = [text for a in shown for text in (a, PRODUCTS[a]["name"], "$10.0 to $20.0")]
            texts = ["Back to Search", heading, *arrows, *rows]
            return texts, [name.lower() for name in ("Back to Search", *arrows, *shown)]
        top, name = ["Back to Search", "< Prev"], PRODUCTS[state["asin"]]["name"]
        if self._page != "item":
            body = [] if self._page == "reviews" else [f"The {self._page} of {name}."]
            return top + body, [button.lower() for button in top]
        buttons = ["Description", "Features", "Reviews", "Buy Now"]
        options = [text for key, values in OPTIONS.items() for text in (key, *values)]
        texts = [*top, *options, name, "Price: $10.0 to $20.0", "Rating: N.A.", *buttons]
        return texts, [text.lower() for text in top + buttons + options if text not in OPTIONS]
