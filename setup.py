"""Ships csrc/ inside the package. Installing compiles nothing."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["widegauss", "widegauss.*"]), "widegauss.csrc"],
    package_dir={"widegauss": "widegauss", "widegauss.csrc": "csrc"},
    package_data={
        "widegauss": ["py.typed", "__init__.pyi"],
        "widegauss.csrc": ["**/*.h", "**/*.cpp", "**/*.cu", "**/*.cuh"],
        "widegauss.cli.recipes": ["*.toml"],
        "widegauss.cli.runs": ["*.html"],
    },
    include_package_data=False,
)
