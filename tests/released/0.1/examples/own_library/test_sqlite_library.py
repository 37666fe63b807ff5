from speedtune.testing import LibraryContract


class TestSQLite(LibraryContract):
    library = "sqlite"
