"""A GRU over the history. In LSTUR (An et al., 2019) it starts from an embedding of the user's id."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.model.architecture import Architecture
from bigfair.model.network import Histories, UserEncoder

FORGETS_USER = 0.5  # in training, so that the model also learns to do without the id


class GruUserEncoder(UserEncoder):
    """The equations of torch's GRU, written out so that an article is projected only once."""

    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__(size)
        self.long_term = nn.Parameter(torch.zeros(1 + architecture.users, size))
        self.inputs = nn.Linear(size, 3 * size)
        recurrent = nn.Linear(size, 3 * size)
        self.recurrent_weight, self.recurrent_bias = recurrent.weight, recurrent.bias

    def per_news(self, vectors: Tensor) -> Tensor:
        projected: Tensor = self.inputs(vectors)
        return projected

    def encode(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        known = histories.users > 0
        if self.training:
            known = known & (histories.chance >= FORGETS_USER)
        start = F.embedding(histories.users, self.long_term) * known[:, None]
        read = self._read_every_place if self.training else self._read_clicks_only
        return read(start, per_news, histories)

    def _read_every_place(self, state: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        """The same calls and shapes whatever the histories hold, as a training step needs."""
        places = F.embedding(histories.clicks.T, per_news).unbind()
        for inputs, clicked in zip(places, histories.mask.T[..., None].unbind(), strict=True):
            state = torch.where(clicked, self._cell(inputs, state), state)
        return state

    def _read_clicks_only(self, start: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        """Half the work or less, but it reads the histories' lengths from the device."""
        # Longest first and with gaps closed up, each turn works on a shrinking prefix.
        lengths, order = histories.mask.sum(1).clamp(min=1).sort(descending=True, stable=True)
        clicks = histories.clicks.gather(1, (~histories.mask).byte().argsort(dim=1, stable=True))
        going = torch.arange(int(lengths[0]), device=lengths.device)[:, None] < lengths
        turns = F.embedding(clicks[order].T[: len(going)][going], per_news)
        state, ended = start[order], []
        for inputs in turns.split(going.sum(1).tolist()):
            ended.append(state[len(inputs) :])
            state = self._cell(inputs, state[: len(inputs)])
        return torch.cat([state, *reversed(ended)])[order.argsort()]

    def _cell(self, inputs: Tensor, state: Tensor) -> Tensor:
        reset, update, new = inputs.chunk(3, -1)
        recalled = F.linear(state, self.recurrent_weight, self.recurrent_bias).chunk(3, -1)
        proposal = (new + (reset + recalled[0]).sigmoid() * recalled[2]).tanh()
        return torch.lerp(proposal, state, (update + recalled[1]).sigmoid())
