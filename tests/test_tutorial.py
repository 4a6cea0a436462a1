"""The tutorial's own files and commands, with ADK's real Gemini client and a simulated model."""

import re
import shlex
from pathlib import Path

from support.provider import Answer

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")
SEED = "Help customers with their orders."
RULES = {
    "delayed": 'For a late order, answer "Order N is delayed."',
    "shipped": 'For an order on its way, answer "Order N is shipped."',
}


def status_of(order):
    return "delayed" if order % 2 else "shipped"


def simulated(exchange):
    """As the agent, it obeys the rules that it has. As the optimizer, it adds the next one."""
    if "systemInstruction" not in exchange.body:
        request = exchange.body["contents"][0]["parts"][0]["text"]
        known = sum(rule in request for rule in RULES.values())
        return Answer("\n".join([SEED, *list(RULES.values())[: known + 1]]))
    order = int(re.search(r"Where is order (\d+)", exchange.text)[1])
    if "functionResponse" not in exchange.text:
        return Answer(tool="look_up_order", arguments={"order_id": order})
    knows = RULES[status_of(order)] in exchange.body["systemInstruction"]["parts"][0]["text"]
    return Answer(f"Order {order} is {status_of(order)}." if knows else "I have had a look.")


def write_the_project(folder):
    files = dict(re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE))
    first_case = files["evals/train/order_1.test.json"]
    for order in range(2, 21):
        part = "train" if order <= 6 else "validation" if order <= 10 else "test"
        name = f"evals/{part}/order_{order}.test.json"
        files[name] = first_case.replace("1", str(order)).replace("delayed", status_of(order))
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def without_counts(text):
    """Tokens follow ADK's wording, and the calls in flight at a stop are a matter of timing."""
    return re.sub(r" +\d[\d,]*(?![\d.])", " N", text)


def test_the_tutorials_program_finds_the_same_prompt(tmp_path, provider, warm):
    provider.answer = simulated
    write_the_project(tmp_path)
    done = warm.run(tmp_path / "optimize.py", cwd=tmp_path)
    assert done.stdout.splitlines() == [SEED, *RULES.values()], done.stderr


def test_the_tutorial_goes_as_it_says(tmp_path, provider, warm):
    provider.answer = simulated
    write_the_project(tmp_path)
    statuses = []
    for kind, block in re.findall(r"^```(console|sh)\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE):
        command, shown = block.replace("\\\n", "").removeprefix("$ ").split("\n", 1)
        arguments = shlex.split(command)[1:]
        done = warm.run("-m", "adk_runctx", *arguments, cwd=tmp_path)
        statuses.append(done.returncode)
        if "optimize" in arguments:
            calls, tokens = provider.tally()
        if shown.endswith("...\n"):
            assert done.stdout.startswith(shown.removesuffix("...\n")), done.stderr
        elif kind == "console":
            assert without_counts(done.stdout) == without_counts(shown), done.stderr
    assert statuses == [0, 3, 0, 0, 0, 0]
    assert (tmp_path / "runs/first/best_prompt.txt").read_text() == "\n".join(
        [SEED, *RULES.values()]
    )
    assert f"{calls} calls and {tokens:,} tokens" in (tmp_path / "report.html").read_text("utf-8")
