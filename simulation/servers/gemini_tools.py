"""Gemini Live's function calls, and what their results set off."""

import base64
import json
from collections.abc import Sequence

from turnlog.simulation.servers import gemini_frames as frames
from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.gemini_schema import INVALID_ARGUMENT, Refused, unknown_field
from turnlog.simulation.servers.gemini_state import Batch
from turnlog.simulation.servers.gemini_turns import GeminiTurns
from turnlog.simulation.servers.truth import Call, Item, Json

_RESULT_MEDIA = ("image/png", "image/jpeg", "image/webp", "text/plain")


def result_text(result: Json) -> str:
    response = result.get("response", {})
    return json.dumps(response["output"] if response.keys() == {"output"} else response)


def blob_text(blob: Json) -> str:
    return base64.b64encode(blob.get("data", b"")).decode()


class GeminiTools(GeminiTurns):
    @property
    def tools(self) -> dict[str, Json]:
        return {name: tool.parameters for name, tool in self.setup.tools.items()}

    @move(lambda server: server.generating and server.setup.tools, weight=4)
    def call(self, calls: Sequence[tuple[str, Json]] | None = None) -> None:
        """Make tool calls. Blocking ones end the generation; after the others it can go on."""
        self._call(calls or self._made_up_calls(1))

    @move(lambda server: server.generating and server.setup.tools)
    def call_several(self) -> None:
        self._call(self._made_up_calls(3))

    @move(lambda server: server.generating and server.setup.tools, weight=1, fault=True)
    def call_twice(self, calls: Sequence[tuple[str, Json]] | None = None) -> None:
        """Send the same call as a part of `modelTurn` and again as a `toolCall`."""
        self._call(calls or self._made_up_calls(1), twice=True)
        self._note("F6")

    @move(lambda server: server.generating and server._repeatable_calls(), weight=4)
    def call_again(self) -> None:
        """Make the calls that were last cancelled, under new ids."""
        self._call(self._repeatable_calls())
        self._floor.cancelled_calls = []

    def _made_up_calls(self, count: int) -> list[tuple[str, Json]]:
        return [(next(iter(self.setup.tools)), {"key": self._word("k")}) for _ in range(count)]

    def _repeatable_calls(self) -> list[tuple[str, Json]]:
        return [(call.name, call.arguments) for call in self._floor.cancelled_calls if call.name in self.setup.tools]

    def _call(self, requests: Sequence[tuple[str, Json]], *, twice: bool = False) -> None:
        turn, session, setup = self._turn("generating"), self._session, self.setup
        response = turn.response
        self._note("8760", response.calls)
        calls = [Call(frames.call_id(setup, self._serial()), name, arguments) for name, arguments in requests]
        written = [{"name": call.name, "args": call.arguments, "id": call.id} for call in calls]
        payloads: list[Json] = [{"toolCall": {"functionCalls": written}}]
        if twice:
            parts = [{"functionCall": call} for call in written]
            payloads.insert(0, frames.content(modelTurn=frames.model_turn(setup, *parts)))
        frame = self._output(*payloads)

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
                self._end_output()
                turn.phase = "spent"
            else:
                turn.phase, turn.awaited = "calling", awaited

    def _tool_response(self, body: Json) -> None:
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
                turn = self._floor.turn
                if turn and turn.awaited is batch:
                    turn.phase = "answerable"
                elif batch.results:
                    prompts.append(batch.results)
                    interrupts |= batch.interrupts
                    batch.results, batch.interrupts = [], False
        if interrupts:
            self._note("SIM-33", self._floor.turn and self._floor.turn.visible)
            prompts[0][:0] = self._cut("none")
        for prompt in prompts:
            self._ask(prompt, apart=self.answer_per_result)

    def _check_result(self, result: Json) -> None:
        setup = self.setup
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
        session = self._session
        by_name = (id for id in session.open_calls if session.calls[id].name == result.get("name"))
        id = result.get("id") or next(by_name, "")
        item = self._item("tool_result", result_text(result), id)
        if not (batch := session.open_calls.get(id)):
            self._ignore_result(item, session.calls.get(id))
            return None
        self._join(item)
        for part in result.get("parts", ()):
            if self.setup.model.modern and part["inlineData"]["mimeType"].startswith("image/"):
                self._join(self._item("image", blob_text(part["inlineData"]), id))
        if id in self._floor.stale_calls:
            if "error" in result["response"]:
                self._release_stale_call(id, item)
            return None

        if batch.blocking or not result.get("willContinue"):
            del session.open_calls[id]
        scheduling = None if batch.blocking or self.setup.vertex else result.get("scheduling")
        if scheduling != "SILENT":
            batch.results.append(item)
        batch.interrupts |= scheduling == "INTERRUPT"
        if not batch.blocking and batch.response.words:
            self._note("8760-accepted", not self._was_read(batch.response.words[-1][0]))
        return batch

    def _is_answerable(self, batch: Batch, result: Json) -> bool:
        if batch not in self._session.open_calls.values():
            return True
        if batch.blocking or self.setup.model.extended_thinking:
            return False
        return self.answer_per_result or result.get("willContinue", False)

    def _ignore_result(self, item: Item, call: Call | None) -> None:
        """No frame says so, and the socket stays open."""
        self.truth.refused.append(item)
        if call and call.voided:
            item.refused = call.voided
            self._refusal(f"result for the cancelled call {call.id}", call.voided)
        elif call and self.setup.model.stuck_on_open_call and self._answered_before_the_drop(call):
            self._refusal(f"second result for the call {call.id}, after a resume", knowable=False)
        else:
            self._refusal(f"result for the call {item.call_id}, which is not open on this connection")

    def _answered_before_the_drop(self, call: Call) -> bool:
        return any(item.call_id == call.id and item.connection != self.connection for item in self.truth.items)

    def _release_stale_call(self, id: str, error: Item) -> None:
        del self._floor.stale_calls[id], self._session.open_calls[id]
        self._close_empty_turn([error])
