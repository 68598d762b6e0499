"""English headlines tell of the past in the present tense."""

_IRREGULAR = """beat:beat became:become began:begin begun:begin bought:buy broke:break broken:break
    brought:bring built:build came:come caught:catch chose:choose chosen:choose drew:draw drawn:draw
    fell:fall fallen:fall fled:flee fought:fight found:find gave:give given:give got:get grew:grow
    grown:grow held:hold kept:keep led:lead left:leave lost:lose made:make met:meet overtook:overtake
    paid:pay ran:run rose:rise risen:rise said:say sank:sink saw:see sent:send shot:shoot sold:sell
    sought:seek spoke:speak stole:steal struck:strike taken:take took:take told:tell threw:throw went:go
    withdrew:withdraw withdrawn:withdraw won:win wrote:write become:become cut:cut hit:hit put:put
    quit:quit set:set shut:shut"""
_BASE_OF = dict(pair.split(":") for pair in _IRREGULAR.split())


def present_forms(word: str) -> list[str]:
    """Guesses at the present tense of a verb in the past. Spelling alone cannot tell which guess is right.

    Args:
        word: An English word.

    Returns:
        Its possible plural and singular forms. There are none unless it looks like a past tense.

    Example:
        >>> present_forms("denied")
        ['deny', 'denies']
    """
    if word in _BASE_OF:
        bases = [_BASE_OF[word]]
    elif not (word.endswith("ed") and len(word) > 3 and word.isalpha() and word.islower()):
        return []
    elif word.endswith("ied") and len(word) > 4:
        return [f"{word[:-3]}y", f"{word[:-3]}ies"]
    elif word[-3] == word[-4]:  # banned, killed
        bases = [word[:-3], word[:-2]]
    else:  # voted, warned
        bases = [word[:-1], word[:-2]]
    return [form for base in bases for form in (base, base + _singular_ending(base))]


def _singular_ending(base: str) -> str:
    return "es" if base.endswith(("s", "x", "z", "ch", "sh", "o")) else "s"
