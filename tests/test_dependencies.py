from importlib.metadata import version

from lowest import lower_bound, requirements


def test_every_dependency_has_a_lower_bound():
    assert [requirement.name for requirement in requirements() if not lower_bound(requirement)] == []


def test_the_installed_versions_are_within_the_bounds():
    """So a bound that is too high to have been tested fails too."""
    installed = {requirement: version(requirement.name) for requirement in requirements(skipped_extras=["bench"])}
    assert {str(wanted): found for wanted, found in installed.items() if found not in wanted.specifier} == {}
