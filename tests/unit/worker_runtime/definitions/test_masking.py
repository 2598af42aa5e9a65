from perdure.definitions.masking import SecretMasker
from tests.support.caps import within_caps


def test_a_value_that_is_added_later_is_masked_too_and_a_blank_one_masks_nothing():
    mask = SecretMasker()
    mask.add(b"")
    assert mask.text("first second") == "first second"
    mask.add(b"first")
    assert mask.text("first second") == "*** second"
    mask.add(b"second")
    assert mask.json({"first": ["second", 2]}) == {"***": ["***", 2]}


def test_thousands_of_values_cost_little():
    mask = SecretMasker()
    with within_caps():
        for number in range(2000):
            mask.add(b"value-%04d" % number)
        assert mask.text("value-0000, value-1999, value-2000") == "***, ***, value-2000"
