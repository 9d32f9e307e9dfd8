"""Runs three refunds, and checks each against the shop's ledger."""

from handrail.cli.demo.harness import Demo, NarratedTask
from handrail.cli.render.screen import QUIET
from handrail.dev.python_server import python_server
from handrail_examples.refund import CASES, CONFIG

_EVIDENCE = {
    "refunded": "the shop's ledger shows one hold and one payment",
    "declined": "the shop's ledger shows the hold released, and no payment",
}


def run(demo: Demo) -> list[str]:
    """Runs every refund case, and returns what is wrong with their outcomes."""
    screen, directory = demo.screen, demo.directory
    problems = []
    screen.heading("A refund workflow")
    screen.say("A rule pays what is safe to pay. A person reviews the rest.", QUIET)
    with (
        python_server(
            "handrail_examples.refund.backend", directory / "shop.db", logs=directory
        ) as url,
        demo.example(CONFIG, "shop", {"SHOP_URL": url}, workers=1) as example,
    ):
        for number, case in enumerate(CASES, 1):
            screen.say(f"\n{number}. {case.title}\n", "bold")
            task = NarratedTask(example, "refund", case.input, omit=("write", "result"))
            view = task.run(case.decision or "reject")
            decision = task.decisions[-1][1] if task.decisions else None
            problem = case.verify(url, view, decision)
            problems += demo.report_outcome(problem, _EVIDENCE.get(view.outcome or "", ""))
    return problems
