"""Every known way in which a realtime session goes wrong, each with scenarios that must pass.

`CATALOGUE` has the 31 findings that the pydantic-ai project (https://github.com/pydantic/pydantic-ai) catalogued
against its own realtime session. The ids and the evidence labels are theirs.

`EXPLORED` has what turnlog's own exploration found. To add one, paste its shrunk script into `explored.py`, after
the last one, since the ids (X-1, X-2, ...) go by position:

    @_finding(XAI, "What happens.", "What rules it out.").scenario(turn_detection=None, variant={"truncates": False})
    def a_clear_meets_a_drop(call: Call) -> None:
        call.clear_audio()
        call.drop()

The invariants are checked at every step, so such a script needs no `expect` of its own. Then put the output of
`turnlog findings --markdown` into docs/findings.md.
"""

from turnlog.simulation.findings import by_id, explored, obligations, ordering, outbox
from turnlog.simulation.findings.finding import Finding

BY_MECHANISM: dict[str, tuple[Finding, ...]] = {
    "State per response id": by_id.FINDINGS,
    "An explicit start, and history in the provider's order": ordering.FINDINGS,
    "Obligations that only their own answer settles": obligations.FINDINGS,
    "One outbox and one reader": outbox.FINDINGS,
}
CATALOGUE = tuple(finding for group in BY_MECHANISM.values() for finding in group)
EXPLORED: tuple[Finding, ...] = explored.FINDINGS
GROUPS = BY_MECHANISM | ({"Found by exploration": EXPLORED} if EXPLORED else {})
