"""One thread generates the images for all requests, and batches the compatible ones."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

from PIL.Image import Image

from latentloom.inference.generator import GenerationRequest, MultiAdapterGenerator, Sampling
from latentloom.serving.errors import APIError
from latentloom.serving.server_config import Limits

Generated = tuple[Image, bool]  # an image, and whether the safety checker blanked it


@dataclass(eq=False)
class _Pending:
    model: str
    how: Sampling
    wanted: list[GenerationRequest]
    generated: list[Generated] = field(default_factory=list)
    result: "Future[list[Generated]]" = field(default_factory=Future)


class Batcher:
    """The oldest request always goes next, so requests with other settings cannot starve it."""

    def __init__(self, generator: MultiAdapterGenerator, limits: Limits) -> None:
        self._generator, self._limits = generator, limits
        self._queue: list[_Pending] = []
        self._changed = threading.Condition()
        self.batches = self.images = 0
        threading.Thread(target=self._work, daemon=True).start()

    @property
    def waiting(self) -> int:
        return sum(not request.result.done() for request in self._queue)

    def submit(
        self, model: str, how: Sampling, wanted: list[GenerationRequest]
    ) -> "Future[list[Generated]]":
        """Queue a request. Canceling the future drops the images that have not been started."""
        with self._changed:
            if self.waiting >= self._limits.queue:
                message = f"{self.waiting} requests are waiting, which is the limit. Try again."
                raise APIError(503, "queue_full", message)
            self._queue = [*self._open(), request := _Pending(model, how, wanted)]
            self._changed.notify()
        return request.result

    def _open(self) -> list[_Pending]:
        return [request for request in self._queue if not request.result.done()]

    def _work(self) -> None:
        while True:
            with self._changed:
                self._queue = self._changed.wait_for(self._open)
                first, queue = self._queue[0], self._queue
            alike = (o for o in queue if (o.model, o.how) == (first.model, first.how))
            batch = [(o, image) for o in alike for image in o.wanted[len(o.generated) :]]
            self._generate(first, batch[: self._limits.batch])

    def _generate(self, first: _Pending, batch: list[tuple[_Pending, GenerationRequest]]) -> None:
        error = None
        try:
            self._generator.set_adapter(first.model)
            generated = self._generator.generate_batch([image for _, image in batch], first.how)
            for (request, _), image in zip(batch, generated, strict=True):
                request.generated.append(image)
            self.batches, self.images = self.batches + 1, self.images + len(batch)
        except Exception as caught:  # Pass the error to the requests, and keep the server running.
            error = caught
        for request in {request for request, _ in batch}:
            is_over = error or len(request.generated) == len(request.wanted)
            if is_over and request.result.set_running_or_notify_cancel():
                if error:
                    request.result.set_exception(error)
                else:
                    request.result.set_result(request.generated)
