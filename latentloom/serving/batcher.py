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
class _Order:
    model: str
    how: Sampling
    subjects: list[GenerationRequest]
    drawn: list[Generated] = field(default_factory=list)
    result: "Future[list[Generated]]" = field(default_factory=Future)


class Batcher:
    """The oldest request always goes next, so requests with other settings cannot starve it."""

    def __init__(self, generator: MultiAdapterGenerator, limits: Limits) -> None:
        self._generator, self._limits = generator, limits
        self._orders: list[_Order] = []
        self._changed = threading.Condition()
        self.batches = self.pictures = 0
        threading.Thread(target=self._work, daemon=True).start()

    @property
    def waiting(self) -> int:
        return sum(not order.result.done() for order in self._orders)

    def submit(
        self, model: str, how: Sampling, subjects: list[GenerationRequest]
    ) -> "Future[list[Generated]]":
        """Queue a request. Canceling the future drops the images that have not been started."""
        with self._changed:
            if self.waiting >= self._limits.queue:
                message = f"{self.waiting} requests are waiting, which is the limit. Try again."
                raise APIError(503, "queue_full", message)
            self._orders = [*self._open(), order := _Order(model, how, subjects)]
            self._changed.notify()
        return order.result

    def _open(self) -> list[_Order]:
        return [order for order in self._orders if not order.result.done()]

    def _work(self) -> None:
        while True:
            with self._changed:
                self._orders = self._changed.wait_for(self._open)
                first, orders = self._orders[0], self._orders
            alike = (o for o in orders if (o.model, o.how) == (first.model, first.how))
            batch = [(o, subject) for o in alike for subject in o.subjects[len(o.drawn) :]]
            self._draw(first, batch[: self._limits.batch])

    def _draw(self, first: _Order, batch: list[tuple[_Order, GenerationRequest]]) -> None:
        error = None
        try:
            self._generator.set_adapter(first.model)
            drawn = self._generator.generate_batch([subject for _, subject in batch], first.how)
            for (order, _), image in zip(batch, drawn, strict=True):
                order.drawn.append(image)
            self.batches, self.pictures = self.batches + 1, self.pictures + len(batch)
        except Exception as caught:  # Pass the error to the requests, and keep the server running.
            error = caught
        for order in {order for order, _ in batch}:
            is_over = error or len(order.drawn) == len(order.subjects)
            if is_over and order.result.set_running_or_notify_cancel():
                if error:
                    order.result.set_exception(error)
                else:
                    order.result.set_result(order.drawn)
