"""Textbook modules with the names, keys and calling conventions of the repositories that `patch` knows.

They are used when the real repositories are not at hand. When they are, the tests check that the two agree.
"""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from bench.baseline.attention import additive_attention
from bench.drop_in import repositories
from tests.nn.patching import loss_stand_ins


def opennmt(source):
    """`source` is the major version of a stand-in, or a folder that holds the real `onmt/`."""
    return _opennmt(source) if isinstance(source, int) else repositories.opennmt(source)


def pointer_summarizer(checkout, **settings):
    """Their `model` module, or with no `checkout` the stand-in. `settings` are entries of their `config`."""
    if checkout is None:
        return _pointer_summarizer(**settings)
    return repositories.pointer_summarizer(checkout, "model", **settings)


def _opennmt(major: int) -> SimpleNamespace:
    class GlobalAttention(nn.Module):
        def __init__(self, dim, attn_type="mlp"):
            super().__init__()
            self.attn_type, self.attn_func = attn_type, "softmax"
            if attn_type == "mlp":
                self.linear_context, self.linear_query = nn.Linear(dim, dim, bias=False), nn.Linear(dim, dim)
                self.v = nn.Linear(dim, 1, bias=False)
            else:
                self.linear_in = nn.Linear(dim, dim, bias=False) if attn_type == "general" else nn.Identity()
            self.linear_out = nn.Linear(2 * dim, dim, bias=attn_type == "mlp")

        def attend(self, state, memory, lengths):
            if state.dim() == 2:
                return tuple(part.squeeze(1) for part in self.attend(state[:, None], memory, lengths))
            positions = torch.arange(memory.shape[1], device=memory.device)
            mask = None if lengths is None else positions < lengths[:, None]
            if self.attn_type != "mlp":
                scores = torch.einsum("bth,bsh->bts", self.linear_in(state), memory)
                attention = (scores if mask is None else scores + mask.log()[:, None]).softmax(2)
                return self.linear_out(torch.cat([attention @ memory, state], 2)).tanh(), attention
            query, keys = self.linear_query(state), self.linear_context(memory)
            context, attention = additive_attention(query, keys, self.v.weight.flatten(), memory, mask)
            return self.linear_out(torch.cat([context, state], 2)), attention

        if major == 2:

            def forward(self, source, memory_bank, memory_lengths=None, coverage=None):
                parts = self.attend(source, memory_bank, memory_lengths)
                return parts if source.dim() == 2 else tuple(part.transpose(0, 1) for part in parts)
        else:

            def forward(self, src, enc_out, src_len=None, coverage=None):
                return self.attend(src, enc_out, src_len)

    class CopyGenerator(nn.Module):
        def __init__(self, size, words, pad):
            super().__init__()
            self.linear, self.linear_copy, self.pad_idx = nn.Linear(size, words), nn.Linear(size, 1), pad

        def forward(self, hidden, attn, src_map):
            scores, gate = self.linear(hidden), self.linear_copy(hidden).sigmoid()
            scores[:, self.pad_idx].fill_(-torch.inf)
            gated = gate * attn
            if major == 2:
                copied = torch.einsum("tbs,sbc->tbc", gated.unflatten(0, (-1, src_map.shape[1])), src_map)
            else:  # version 3 takes attention time first, and gives its rows batch first
                copied = torch.einsum("tbs,bsc->btc", gated.unflatten(0, (-1, len(src_map))), src_map)
            return torch.cat([(1 - gate) * scores.softmax(1), copied.flatten(0, 1)], 1)

    class CopyGeneratorLoss(nn.Module):
        def __init__(self, words, force_copy, ignore_index):
            super().__init__()
            self.vocab_size, self.force_copy, self.ignore_index = words, force_copy, ignore_index
            self.unk_index, self.eps = 0, 1e-20

        def forward(self, scores, align, target):
            in_source = align != self.unk_index
            copy_only = in_source if self.force_copy else in_source & (target == self.unk_index)
            both = scores.gather(1, torch.stack([target, self.vocab_size + align], 1))
            probability = both[:, 0] * ~copy_only + both[:, 1] * in_source + self.eps
            return -probability.log() * (target != self.ignore_index)

    return SimpleNamespace(
        major=major,
        GlobalAttention=GlobalAttention,
        CopyGenerator=CopyGenerator,
        CopyGeneratorLoss=CopyGeneratorLoss,
        LossCompute=loss_stand_ins.CommonCopyGeneratorLossCompute
        if major == 2
        else loss_stand_ins.LossCompute,
    )


def _pointer_summarizer(vocab_size: int, emb_dim: int, hidden_dim: int, is_coverage: bool) -> SimpleNamespace:
    wide = 2 * hidden_dim

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(vocab_size, emb_dim)
            self.lstm = nn.LSTM(emb_dim, hidden_dim, batch_first=True, bidirectional=True)
            self.W_h = nn.Linear(wide, wide, bias=False)

        def forward(self, input, seq_lens):
            packed, state = self.lstm(pack_padded_sequence(self.embedding(input), seq_lens, batch_first=True))
            memory = pad_packed_sequence(packed, batch_first=True)[0].contiguous()
            return memory, self.W_h(memory).flatten(0, 1), state

    class ReduceState(nn.Module):
        def __init__(self):
            super().__init__()
            self.reduce_h, self.reduce_c = nn.Linear(wide, hidden_dim), nn.Linear(wide, hidden_dim)

        def forward(self, hidden):
            pairs = zip((self.reduce_h, self.reduce_c), hidden, strict=True)
            return tuple(reduce(torch.cat(both.unbind(), 1)).relu()[None] for reduce, both in pairs)

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            if is_coverage:
                self.W_c = nn.Linear(1, wide, bias=False)
            self.decode_proj, self.v = nn.Linear(wide, wide), nn.Linear(wide, 1, bias=False)

        def forward(self, s_t_hat, encoder_outputs, encoder_feature, enc_padding_mask, coverage):
            query, keys = self.decode_proj(s_t_hat)[:, None], encoder_feature.view_as(encoder_outputs)
            covered = (coverage[:, None], self.W_c.weight.flatten()) if is_coverage else ()
            context, attention = additive_attention(
                query, keys, self.v.weight.flatten(), encoder_outputs, enc_padding_mask.bool(), *covered
            )
            attention = attention.squeeze(1)
            return context.squeeze(1), attention, coverage + attention if is_coverage else coverage

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention_network, self.embedding = Attention(), nn.Embedding(vocab_size, emb_dim)
            self.x_context = nn.Linear(wide + emb_dim, emb_dim)
            self.lstm = nn.LSTM(emb_dim, hidden_dim, batch_first=True)
            self.p_gen_linear = nn.Linear(2 * wide + emb_dim, 1)
            self.out1, self.out2 = nn.Linear(hidden_dim + wide, hidden_dim), nn.Linear(hidden_dim, vocab_size)

        def forward(
            self, y_t_1, s_t_1, encoder_outputs, encoder_feature, enc_padding_mask,
            c_t_1, extra_zeros, enc_batch_extend_vocab, coverage, step,
        ):  # fmt: skip
            def attend(state):
                query = torch.cat(state, 2).squeeze(0)
                return query, *self.attention_network(
                    query, encoder_outputs, encoder_feature, enc_padding_mask, coverage
                )

            primed = step == 0 and not self.training
            coverage = attend(s_t_1)[3] if primed else coverage
            x = self.x_context(torch.cat([c_t_1, self.embedding(y_t_1)], 1))
            state = self.lstm(x[:, None], s_t_1)[1]
            query, context, attention, updated = attend(state)
            gate = self.p_gen_linear(torch.cat([context, query, x], 1)).sigmoid()
            words = gate * self.out2(self.out1(torch.cat([state[0].squeeze(0), context], 1))).softmax(1)
            words = words if extra_zeros is None else torch.cat([words, extra_zeros], 1)
            words = words.scatter_add(1, enc_batch_extend_vocab, ((1 - gate) * attention).to(words.dtype))
            return words, state, context, attention, gate, coverage if primed else updated

    return SimpleNamespace(Encoder=Encoder, ReduceState=ReduceState, Attention=Attention, Decoder=Decoder)
