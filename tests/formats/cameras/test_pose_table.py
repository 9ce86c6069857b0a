import pytest

from tests.assertions import raises_code
from videolifter.formats.cameras.pose_table import read_pose_table


@pytest.mark.parametrize(
    "text",
    [
        "0.5 1.5 -2 3 0 0 0 1",
        '"t","x","y","z","qx","qy","qz","qw"\n"0.5","1.5","-2","3","0","0","0","1"',
        "0.5;1.5;-2;3;0;0;0;1",
        "t;x;y;z;q1;q2;q3;q4\r\n0,5;1,5;-2;3;0;0;0;1\r\n",
        "0,5\t1,5\t-2\t3\t0\t0\t0\t1",
        "sep=,\nTake 2\n\nt,x,y,z,qx,qy,qz,qw\ns,m,m,m,,,,\n0.5,1.5,\N{MINUS SIGN}2,3,0,0,0,1",
        "# timestamp tx ty tz qw qx qy qz\n0.5 1.5 -2 3 1 0 0 0",
        "Q_w,Q_x,Q_y,Q_z,Z [m],Y [m],X [m],Time (s),note\n1,0,0,0,3,-2,1.5,0.5,start of lap",
        ",frame,timestamp,tx,ty,tz,qx,qy,qz,qw\n0,15,0.5,1.5,-2,3,0,0,0,1",
    ],
)
def test_spreadsheet_dialects_are_parsed(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    (pose,), timestamps = read_pose_table(tmp_path / "a.csv")
    assert [*timestamps, *pose.compute_inverse().translation] == [0.5, 1.5, -2, 3]
    assert pose.rotation.trace() == 3


@pytest.mark.parametrize("cell", ["nan", "n/a"])
def test_invalid_first_row_is_not_a_header(tmp_path, cell):
    (tmp_path / "a.tum").write_text(f"{cell} 0 0 0 0 0 0 1\n1 1 0 0 0 0 0 1\n")
    with raises_code("invalid_poses", match="numbers"):
        read_pose_table(tmp_path / "a.tum")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("#N/A,1,0,0,0,0,0,1", "'#N/A'"),
        ("1,,0,0,0,0,0,1", "''"),
        ("1,1,0,0,0,0,1", "7 columns"),
        ("1,0,0,0,1,5,2,3", "invalid rotation"),
    ],
)
def test_invalid_row_is_reported(tmp_path, row, cause):
    (tmp_path / "a.csv").write_text(f"# poses\n0,0,0,0,0,0,0,1\n{row}\n")
    with raises_code("invalid_poses", match=f"line 3, .*{cause}"):
        read_pose_table(tmp_path / "a.csv")
