import numpy as np
import pytest

from meshipu import UserError
from meshipu.data.examples import fingerprint
from meshipu.models import _sales_data

PARAMS = {"target": "sales", "buckets": 64, "categorical": "shop"}
PARAMS |= {"ignore": "", "decimal": "", "date_format": ""}
PLAIN = """date,shop,region,price,sales
2024-01-02,1,North,1234.5,5263
2024-03-24,70,South,,0
2024-11-30,1,North,-0.25,12.5
"""


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8", **params):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return _sales_data.read(tmp_path / "table.csv", PARAMS | params)

    return run


def test_each_kind_of_column(read):
    examples = read(PLAIN)
    north, south, north_again = examples.features.pop("region")
    assert north == north_again != south
    expected = {"date.weekday": [2, 7, 6], "date.day": [2, 24, 30], "date.month": [1, 3, 11]}
    expected |= {"shop": [1, 6, 1], "price": [1234.5, np.nan, -0.25]}
    np.testing.assert_equal({k: v.tolist() for k, v in examples.features.items()}, expected)
    assert examples.labels.tolist() == [5263, 0, 12.5]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (PLAIN.replace("\n", "\r\n"), {"encoding": "utf-8-sig"}),
        (PLAIN.replace(",", "\t"), {}),
        ("Report, 2024\n,,,,\n" + PLAIN.upper().replace(",", " , ") + "\n,,,,\n", {}),
        (PLAIN.replace(",", ";").replace(".", ",").replace("5263", "5.263"), {"decimal": "comma"}),
        (PLAIN.replace("1234.5", '"$1,234.50"').replace("-0.25", "-25%"), {"decimal": "point"}),
        (PLAIN.replace(",,", ",N/A,").replace(",70,", ",070.0,").replace("-02,", "-02 10:30,"), {}),
        ("".join(f"{n or ''},{row}\n" for n, row in enumerate(PLAIN.split())), {}),
        (
            "sales,price,note,region,shop,date\n5263,1234.5,a,North,1,02/01/2024\n"
            "0,,7,South,70,24/03/2024\n12.5,-0.25,b,North,1,30/11/2024",
            {"date_format": "%d/%m/%Y", "ignore": "Note"},
        ),
    ],
)
def test_other_spellings_give_the_same_examples(read, text, options):
    assert fingerprint(read(text, **options)) == fingerprint(read(PLAIN))


def test_a_later_file_without_the_target_gets_the_same_codes(read):
    later = read("region,shop\nSouth,70\n")
    assert later.labels is None
    assert later.features["region"][0] == read(PLAIN).features["region"][1]


def test_decimal_commas_do_not_pass_for_delimiters(read):
    later = read("price;shop\n1,5;1\n2,5;2\n", decimal="comma")
    assert later.features["price"].tolist() == [1.5, 2.5]


def test_names_that_differ_only_in_odd_letters_stay_apart(read):
    examples = read("größe,grüße,価格,sales\n1,2,3,4\n", categorical="")
    assert sorted(column[0] for column in examples.features.values()) == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace("1234.5", '"1,234"'), "line 2: price is '1,234'.*decimal=comma"),
        (PLAIN.replace(",", ";").replace("12.5", "1.250"), "line 4: sales.*may mark thousands"),
        (PLAIN.replace("-0.25", "about 3"), "line 4: price.*categorical=price"),
        (PLAIN.replace("1234.5", "1e60"), "line 2: price"),
        (PLAIN.replace("2024-01-02", "01/02/2024"), "line 2: date.*date_format"),
        (PLAIN.replace(",0\n", ",\n"), "line 3: sales is missing"),
        (PLAIN.replace("12.5", "-1"), "line 4: sales.*not negative"),
        (PLAIN + "Total,,,,5275.5\n", "line 5: a row of totals"),
        (PLAIN + "2024-12-01,1\n", "line 5: there are 2 cells"),
        (PLAIN.replace("South", '"South'), "quoting"),
        (PLAIN.replace("region", "Price"), "column 4 needs a name of its own"),
        (PLAIN.replace("shop", "shops"), "no column 'shop'. Did you mean 'shops'"),
        (PLAIN.split()[0], "rows under it"),
    ],
)
def test_a_doubtful_file_is_refused_by_line(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)
