from invoice import total


def test_prices_add_up():
    assert total([250, 750]) == 1000


def test_a_discount_is_a_share_of_the_sum():
    assert total([250, 750], discount_percent=10) == 900
