"""Gemini Live's function calls, and what their results set off."""

from collections.abc import Sequence
from dataclasses import dataclass

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.gemini import frames
from turnlog.simulation.servers.gemini.line import Batch, Line
from turnlog.simulation.servers.gemini.schema import INVALID_ARGUMENT, Refused, blob_text, result_text, unknown_field
from turnlog.simulation.servers.gemini.turns import Turns, end
from turnlog.simulation.servers.truth import Call, Item, Json

_RESULT_MEDIA = ("image/png", "image/jpeg", "image/webp", "text/plain")


@dataclass
class ToolCalls:
    line: Line
    turns: Turns

    def can_call(self) -> bool:
        return bool(self.turns.generating and self.line.setup.tools)

    @move(lambda calls: calls.can_call(), weight=4)
    def call(self, calls: Sequence[tuple[str, Json]] | None = None) -> None:
        """Make tool calls. Blocking ones end the generation; after the others it can go on."""
        self._call(calls or self._made_up_calls(1))

    @move(lambda calls: calls.can_call())
    def call_several(self) -> None:
        self._call(self._made_up_calls(3))

    @move(lambda calls: calls.can_call(), weight=1, fault=True)
    def call_twice(self, calls: Sequence[tuple[str, Json]] | None = None) -> None:
        """Send the same call as a part of `modelTurn` and again as a `toolCall`."""
        self._call(calls or self._made_up_calls(1), twice=True)
        self.line.note("F6")

    @move(lambda calls: calls.can_call() and calls.turns.generating.audio)
    def call_during_filler(self, calls: Sequence[tuple[str, Json]] | None = None) -> None:
        """The filler's last audio and the end of the turn follow within 40 ms, even a blocking call (reported)."""
        turn = self.turns.require("generating")
        self.call(calls)
        turn.response.audio.append((self.line.send(frames.content(**frames.audio(self.line.setup, 40))), 40))
        turn.phase, turn.awaited = "spent", None
        self.turns.finish()
        self.turns.complete_turn()

    @move(lambda calls: calls.turns.generating and calls._repeatable_calls(), weight=4)
    def call_again(self) -> None:
        """Make the calls that were last cancelled, under new ids."""
        self._call(self._repeatable_calls())
        self.turns.cancelled_calls = []

    def _made_up_calls(self, count: int) -> list[tuple[str, Json]]:
        return [(next(iter(self.line.setup.tools)), {"key": self.line.word("k")}) for _ in range(count)]

    def _repeatable_calls(self) -> list[tuple[str, Json]]:
        return [
            (call.name, call.arguments) for call in self.turns.cancelled_calls if call.name in self.line.setup.tools
        ]

    def _call(self, requests: Sequence[tuple[str, Json]], *, twice: bool = False) -> None:
        turn, session, setup = self.turns.require("generating"), self.line.session, self.line.setup
        response = turn.response
        self.line.note("8760", response.calls)
        calls = [Call(frames.call_id(setup, self.line.serial()), name, arguments) for name, arguments in requests]
        written = [{"name": call.name, "args": call.arguments, "id": call.id} for call in calls]
        payloads: list[Json] = [{"toolCall": {"functionCalls": written}}]
        if twice:
            parts = [{"functionCall": call} for call in written]
            payloads.insert(0, frames.content(modelTurn=frames.model_turn(setup, *parts)))
        frame = self.turns.output(*payloads)

        batches = {batch.blocking: batch for batch in session.open_calls.values() if batch.response is response}
        for call in calls:
            tool = setup.tools.get(call.name)  # a script may have the model invent one
            blocking = tool.blocking if tool else setup.model.non_blocking not in ("default", "only")
            call.completed = frame
            response.calls.append(call)
            session.calls[call.id] = call
            session.open_calls[call.id] = batches.setdefault(blocking, Batch(response, blocking))

        # Extended thinking holds its turn open for the results, though its calls are non-blocking in name.
        if awaited := batches.get(not setup.model.extended_thinking):
            response.status, response.ended = "completed", frame
            if setup.model.voice == "cascade":
                self.turns.end_output()
            else:
                turn.phase, turn.awaited = "calling", awaited

    def tool_response(self, body: Json) -> None:
        results = body.get("functionResponses", [])
        if not results:
            raise Refused(f"{INVALID_ARGUMENT} A toolResponse needs functionResponses.")
        for result in results:
            self._check_result(result)
        prompts: list[list[Item]] = []
        interrupts = False
        for result in results:
            batch = self._take_result(result)
            if batch and self._is_answerable(batch, result):
                turn = self.turns.turn
                if turn and turn.awaited is batch:
                    turn.phase = "answerable"
                elif batch.results:
                    prompts.append(batch.results)
                    interrupts |= batch.interrupts
                    batch.results, batch.interrupts = [], False
        if interrupts:
            self.line.note("SIM-33", self.turns.turn and self.turns.turn.visible)
            prompts[0][:0] = self.turns.cut("none", by_user=False)
        for prompt in prompts:
            self.turns.ask(prompt, apart=self.line.variant.answer_per_result)

    def _check_result(self, result: Json) -> None:
        setup = self.line.setup
        if "response" not in result or not (result.get("id") or setup.vertex):
            raise Refused(f"{INVALID_ARGUMENT} A function response needs an id and a response.")
        if "scheduling" in result and setup.model.non_blocking == "only":
            raise Refused(f"{INVALID_ARGUMENT} This model does not support scheduling.")
        if "willContinue" in result and setup.vertex:
            raise unknown_field("willContinue", "functionResponses")
        for part in result.get("parts", ()):
            if (mime_type := part.get("inlineData", {}).get("mimeType")) not in _RESULT_MEDIA:
                raise Refused(f"{INVALID_ARGUMENT} Unsupported type '{mime_type}' in a function response.")

    def _take_result(self, result: Json) -> Batch | None:
        """Add a result to the conversation and to its batch. None if it sets nothing off."""
        session = self.line.session
        by_name = (id for id in session.open_calls if session.calls[id].name == result.get("name"))
        id = result.get("id") or next(by_name, "")
        item = self.line.new_item("tool_result", result_text(result), id)
        if not (batch := session.open_calls.get(id)):
            self._ignore_result(item, session.calls.get(id))
            return None
        self.line.join(item)
        for part in result.get("parts", ()):
            if self.line.setup.model.modern and part["inlineData"]["mimeType"].startswith("image/"):
                self.line.join(self.line.new_item("image", blob_text(part["inlineData"]), id))
        if id in session.stale_calls:
            if "error" in result["response"]:
                session.stale_calls.remove(id)
                del session.open_calls[id]
                turn = self.turns.open_turn([item])
                end(turn.response, self.turns.close_turn(turn), "completed")
            return None

        if batch.blocking or not result.get("willContinue"):
            del session.open_calls[id]
        scheduling = None if batch.blocking or self.line.setup.vertex else result.get("scheduling")
        if scheduling != "SILENT":
            batch.results.append(item)
        batch.interrupts |= scheduling == "INTERRUPT"
        if not batch.blocking and batch.response.words:
            self.line.note("8760-accepted", not self.line.was_read(batch.response.words[-1][0]))
        return batch

    def _is_answerable(self, batch: Batch, result: Json) -> bool:
        if batch not in self.line.session.open_calls.values():
            return True
        if batch.blocking or self.line.setup.model.extended_thinking:
            return False
        return self.line.variant.answer_per_result or result.get("willContinue", False)

    def _ignore_result(self, item: Item, call: Call | None) -> None:
        """No frame says so, and the socket stays open."""
        line = self.line
        line.truth.refused.append(item)
        before_the_drop = any(i.call_id == item.call_id and i.connection != line.connection for i in line.truth.items)
        if call and call.voided:
            item.refused = call.voided
            self.line.refusal(f"result for the cancelled call {call.id}", call.voided)
        elif call and self.line.setup.model.stuck_on_open_call and before_the_drop:
            self.line.refusal(f"second result for the call {call.id}, after a resume", knowable=False)
        else:
            self.line.refusal(f"result for the call {item.call_id}, which is not open on this connection")
