"""The small words of each language, which say where a phrase starts and where it cannot end."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Grammar:
    """A language's function words, in lower case. A phrase ends on none of them.

    Args:
        openers: Prepositions and conjunctions. A text can be cut just before one.
        binders: Articles, auxiliaries and the like. A text cannot be cut on either side of one.

    Example:
        >>> "of" in Grammar(openers=frozenset({"after"}), binders=frozenset({"of"}))
        True
    """

    openers: frozenset[str]
    binders: frozenset[str]

    def __contains__(self, word: str) -> bool:
        return word in self.openers or word in self.binders


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def _grammar(openers: str, binders: str) -> Grammar:
    return Grammar(openers=_set(openers), binders=_set(binders))


_GRAMMARS = (
    _grammar(
        openers="""about according across after against along although amid among and around as at
            because before behind between but by despite during following for from if in including inside
            into near on onto or over since through toward towards under unless until upon via when where
            whereas which while who whom whose with within without""",
        binders="""a also an are be been being can could had has have he her his i is its may might must
            my nor not of our said say says shall she should such than that the their these they this
            those to very vs was we were will would your 's ’s""",
    ),
    _grammar(
        openers="""在 与 和 及 以及 或 或者 并 并且 而 而且 但 但是 为 为了 对 对于 向 从 自 于 以 因
            因为 由于 由 将 据 根据 通过 随着 关于 同时 其中 如果 虽然 所以 截至""",
        binders="""的 地 得 之 把 被 让 使 是 有 已 已经 正 正在 也 都 就 还 又 再 更 最 很 不 未 没有 要
            可 能 可以 该 这 那 其 各 每 第 约 近 超 达 达到 至 到 比 共 称 表示 说 指出 宣布 包括 进行
            成为 进一步 继续""",
    ),
    _grammar(openers="", binders="の が を に は と で も へ や から より"),
    _grammar(
        openers="""aber als am an auf aus bei beim bis dass durch für gegen im in mit nach ob oder ohne
            seit um und unter vom von vor wegen weil wenn während zu zum zur zwischen über""",
        binders="""das dem den der des die ein eine einem einen einer eines hat haben ihre ist seine sich
            sind wird wurde""",
    ),
    _grammar(
        openers="""après au aux avant avec car chez contre dans depuis en entre et lors mais ou où par
            pendant pour qui sans selon sous sur vers à""",
        binders="a ce ces cette de des du est la le les leur ne ont que sa se ses son sont un une été",
    ),
    _grammar(
        openers="a al ante con contra desde durante en entre hasta o para pero por según sin sobre tras y",
        binders="de del el es esta este fue ha han la las lo los que se su sus un una",
    ),
    _grammar(
        openers="ao aos após até com contra desde e em entre mas na nas no nos ou para pela pelo por sem à",
        binders="a as da das de do dos foi o os que se seu sua são um uma é",
    ),
    _grammar(
        openers="a ad al alla con contro da dal dalla dopo e ed in ma nel nella o per senza su sul sulla tra",
        binders="che degli dei del della delle di gli ha hanno i il la le lo si sono un una uno è",
    ),
    _grammar(
        openers="aan als bij door en in maar met na naar of om omdat onder op over tegen tot uit voor zonder",
        binders="dat de deze die een heeft hebben het is te van werd wordt zijn",
    ),
    _grammar(
        openers="a ale bez do k ke kvůli mezi na nad nebo o od po pod podle pro proti před při s u v ve z za",
        binders="aby by byl byla bylo je jeho jsou která které který se si že",
    ),
    _grammar(
        openers="في على إلى عن مع بعد قبل خلال بين ضد منذ حتى أو", binders="من أن إن التي الذي هذا هذه قد"
    ),
)

NUMBER_WORDS = _set("""two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety one
    dozen""")
MULTIPLIERS = _set("""hundred thousand million billion trillion bn percent millions milliard milliards
    mille tausend millionen milliarde milliarden prozent mil millón millones milhão milhões bilhão bilhões
    mila milione milioni miliardo miliardi duizend miljoen miljard procent tisíc milion milionu milionů
    miliard miliardy ألف آلاف مليون ملايين مليار""")
"""Words without which the number before them would be another."""
NEGATIONS = _set("""not no never cannot without 不 未 没 没有 无 并未 尚未 不会 不再 不能 不得 不是 无法
    nicht kein keine ne pas não non niet geen لا لم لن""")
NAME_PARTICLES = _set("of de del der di da du van von bin al")
"""They stand inside names, as in Bank of England."""


def grammar_of(words: Iterable[str]) -> Grammar:
    """Tells a text's grammar by its function words. With none to go by, it is that of English.

    Args:
        words: The text's words.

    Returns:
        The grammar that has the most of them.

    Example:
        >>> "die" in grammar_of(["Three", "die", "in", "the", "fire"])
        False
    """
    lowered = [word.lower() for word in words]
    return max(_GRAMMARS, key=lambda grammar: sum(word in grammar for word in lowered))
