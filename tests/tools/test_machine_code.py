"""How machine code is read, and how `build.py check` holds it to its rules."""

from pathlib import Path

from devtools import machine_rules
from devtools.machine_rules import Rule, a_loop_has, broken
from jagforge.compile.kernel_report import Kernel
from jagforge.compile.machine_code import parsed

CODE = parsed(
    """
    /*0000*/       LDC R1, c[0x0][0x28] ;                    /* 0x00000a00ff017b82 */
    /*0010*/       LDG.E.128 R4, desc[UR4][R2.64] ;
    /*0020*/   @P0 LDG.E.128 R8, desc[UR4][R2.64+0x10] ;
    /*0030*/       FADD R0, R0, R7 ;
    /*0040*/       LDG.E.128 R12, desc[UR4][R2.64+0x20] ;
    /*0050*/       BRA.DIV UR4, 0xb0 ;
    /*0060*/       SHFL.BFLY PT, R3, R0, R16, 0x1f ;
    /*0070*/  @!P1 BRA 0x50 ;
    /*0080*/       STG.E desc[UR4][R2.64], R0 ;
    /*0090*/   @P2 BRA 0x10 ;
    /*00a0*/       EXIT ;
    /*00b0*/       WARPSYNC.ALL ;
    /*00c0*/       BRA 0x70 ;
    /*00d0*/       BRA 0xd0;
    """
)
KERNEL = Kernel("file", "some_kernel<float>", "90", 17, 0, 0, 0, "symbol", Path())


def test_a_rare_path_after_the_end_is_no_loop():
    outer, inner = CODE.loops
    assert [len(loop.instructions) for loop in (outer, inner)] == [9, 3]
    assert outer.loops == [inner]
    assert (outer.count("SHFL"), outer.own.count("SHFL"), outer.own.count("STG")) == (1, 0, 1)


def test_a_load_is_in_flight_until_any_of_its_registers_is_used():
    assert (CODE.count("LDG"), CODE.in_flight("LDG")) == (3, 2)


def test_a_rule_fails_if_it_is_broken_or_finds_no_kernel(monkeypatch):
    monkeypatch.setattr(machine_rules, "code_of", lambda kernels: dict.fromkeys(kernels, CODE))
    rules = [
        Rule("some", "shuffle", a_loop_has("SHFL", "LDG")),
        Rule("some", "multiply", a_loop_has("HMMA", "LDG")),
        Rule("other", "shuffle", a_loop_has("SHFL")),
    ]
    assert list(broken([KERNEL], rules)) == [
        "some_kernel<float> must multiply on sm_90",
        "no kernel matches other, which must shuffle",
    ]
