"""The audio that an idle timeout commits.

It is mostly silence, but can hold speech that voice detection missed (OpenAI's SDK), and the model answers that. So it
keeps a place in history ahead of the reply, which is given up unless its transcript has words.
"""

from turnlog.adapters.realtime.port import Port
from turnlog.core.log import events as ev

_TRANSCRIPT_SECONDS = 3  # history waits behind that place


class IdleAudio:
    def __init__(self, port: Port) -> None:
        self._port = port
        self._places: dict[str | None, str | None] = {}  # by item that awaits its transcript; `None` once given up

    def keep_place(self, item_id: str | None) -> None:
        if self._port.setup.transcription and item_id not in self._places:
            self._places[item_id] = id = self._new_place()
            self._port.after(id, _TRANSCRIPT_SECONDS, lambda: self._give_up(item_id))

    def transcribed(self, item_id: str | None, text: str) -> None:
        if item_id in self._places and text.strip():
            self._port.emit(ev.TranscriptEnded(self._places[item_id] or self._new_place(), "final", text))
        else:
            self._give_up(item_id)
        self._places.pop(item_id, None)

    def _new_place(self) -> str:
        self._port.emit(ev.SpeechJoined(id := self._port.new_id("turn")))
        return id

    def _give_up(self, item_id: str | None) -> None:
        if id := self._places.get(item_id):
            self._places[item_id] = None
            self._port.emit(ev.SpeechAbandoned(id))
