import pytest
import xlsxwriter

from cookoff.io.formats import ColumnFormat, FileFormat
from cookoff.io.reading import read_batches, read_file, read_table

DATA = "x,1.5,2,3,4\ny,2.5,7,1,8\nz,0.5,3,9,6\n"
GROUPED = ["id", "in a", "in b", "out a", "out b"]
HEADERS = {
    "id,a,b,c,d\n,kg,m,1/s,%\n": ["id", "a", "b", "c", "d"],
    "id,a,b,c,d\n,(V),(A),(K),(W)\n": ["id", "a", "b", "c", "d"],
    "id,a,b,c,d\ntext,kg,m,s,-\n": ["id", "a", "b", "c", "d"],
    "id,a,b,c,d\nName,Mass,Length,Time,Rate\n,[kg],[m],[s],[%]\n": ["id", "a", "b", "c", "d"],
    "id,a,b,c,d\n,2015=100,in (%),in (%),in (%)\n": ["id", "a", "b", "c", "d"],
    "id,a,b,c,d\n,2015 = 100,in 1000,per 1000,%\n": ["id", "a", "b", "c", "d"],
    "id,a,b,c,d\n,1000,'000,EUR,%\n": ["id", "a", "b", "c", "d"],
    "id,in,,out,\n,a,b,a,b\n": GROUPED,
    ",in,,out,\nid,a,b,a,b\n": GROUPED,
    "id,in,in,out,out\n,a,b,a,b\n": GROUPED,
    ",in,in,out,out\n,a,b,a,b\nid,,,,\n": GROUPED,
    "id,in,,out,\n,2019,2020,2019,2020\n": ["id", "in 2019", "in 2020", "out 2019", "out 2020"],
    "Made today\n\n,Oslo,Oslo,Oslo,Oslo\nid,a,a,b,b\n,,flag,,flag\n": (
        ["id", "a", "a flag", "b", "b flag"]
    ),
    "Made,by,us,this,week\n\nid,a,b,c,d\n": ["id", "a", "b", "c", "d"],
}


@pytest.mark.parametrize("header", HEADERS)
def test_multi_row_header_gives_one_name_per_column(write_file, header):
    table = read_file(write_file(header + DATA))
    assert table.frame.columns == HEADERS[header]
    assert table.frame.rows() == read_table(write_file("v,w,x,y,z\n" + DATA)).rows()
    (batch,) = read_batches(write_file(header + DATA.splitlines()[0]), table.format)
    assert batch.frame.equals(table.frame.head(1))


def test_first_column_name_may_be_in_a_separate_row(write_file):
    table = read_table(write_file("REGION,north,south\nPERIOD,,\n2020-01,1,5\n2020-02,3,4\n"))
    assert table.rows() == [("2020-01", 1, 5), ("2020-02", 3, 4)]


def test_merged_cells_name_their_columns(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for cells, name in {"A1:A2": "id", "B1:C1": "in", "D1:E1": "out"}.items():
            sheet.merge_range(cells, name)
        for index, row in enumerate([[None, *"abab"], ["x", 1, 2, 3, 4], ["y", 5, 6, 7, 9]], 1):
            sheet.write_row(index, 0, row)
    table = read_table(tmp_path / "a.xlsx")
    assert (table.columns, table.row(0)) == (GROUPED, ("x", 1, 2, 3, 4))


def test_title_of_a_second_section_is_skipped(write_file):
    table = read_table(write_file("North,,\nn,a,b\n1,2,3\n4,5,7\n,,\nSouth,,\nn,a,b\n2,9,1\n"))
    assert table["n"].to_list() == [1, 4, 2]


def test_repeated_two_row_header_is_skipped(write_file):
    table = read_file(write_file(("id,a,b,c,d\n,kg,m,s,%\n" + DATA) * 2))
    assert table.line_numbers.to_list() == [3, 4, 5, 8, 9, 10]
    assert "Read lines 1 to 2 as the header, with the names in line 1." in table.messages


@pytest.mark.parametrize(
    "first_row",
    [
        "w,NA,?,-,",
        "w,absent,absent,,",
        "w,(S),(D),,",
        "w,:,..,x,",
        "w,,,,",
        ",2019,2020,,",
        ",<1,>9,,",
        ",inf,-inf,,",
        ",unknown,,,",
        ",USD 5,,,",
        "w,1000,,,",
    ],
)
def test_a_first_row_with_few_numbers_is_data(write_file, first_row):
    assert (
        read_table(write_file(f"id,a,b,c,d\n{first_row}\n{DATA}"), categorical=[*"ab"]).height == 4
    )


def test_a_model_fitted_on_the_lower_row_alone_keeps_its_names(write_file):
    fitted_format = FileFormat({name: ColumnFormat("number") for name in ["a", "b", "a_2", "b_2"]})
    (batch,) = read_batches(write_file(",in,,out,\nid,a,b,a,b\n" + DATA), fitted_format)
    assert batch.frame.row(0) == (1.5, 2, 3, 4)
