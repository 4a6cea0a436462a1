"""The tutorial's own files and commands, with ADK's real Gemini client and a simulated model."""

import runpy
import shutil

from support.manual import ROOT, blocks, commands, comparable, text_of
from support.provider import Answer

EXAMPLE = ROOT / "examples" / "support_agent"


def simulated_gemini():
    """Answer as the example's simulated model does."""
    rules = runpy.run_path(str(EXAMPLE / "simulated.py"))

    def answer(exchange):
        message = exchange.body["contents"][-1]["parts"][0]["text"]
        if system := exchange.body.get("systemInstruction"):
            return Answer(rules["route"](system["parts"][0]["text"], message))
        return Answer(rules["rewrite"](message))

    return answer


def test_the_tutorial_goes_as_it_says(tmp_path, provider, warm):
    provider.answer = simulated_gemini()
    (tmp_path / "support_agent").mkdir()
    (tmp_path / "support_agent/agent.py").write_text(blocks("tutorial.md", "python")[0])
    shutil.copy(EXAMPLE / "cases.csv", tmp_path)
    assert (tmp_path / "cases.csv").read_text().startswith(blocks("tutorial.md", "csv")[0])
    for arguments, shown in commands("tutorial.md"):
        done = warm.run("-m", "adk_runctx", *arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        if shown:
            assert comparable(done.stdout) == comparable(shown)
    assert "Tickets about" in (tmp_path / "runs/first/best_prompt.txt").read_text()
    assert (tmp_path / "report.html").exists()


def test_the_tutorial_is_short():
    assert len(text_of("tutorial.md").split()) <= 1000
