package servers

import "path/filepath"

// FetchPython returns the interpreter of a virtual environment in which requirement (name==version) is installed.
func FetchPython(t T, requirement string) string {
	t.Helper()
	dir := ensureCacheDirectory(t, "python-"+requirement, func(dir string) {
		MustRun(t, NewCommand(t, "python3", "-m", "venv", dir))
		MustRun(t, NewCommand(t, filepath.Join(dir, "bin", "pip"), "install", "--quiet", requirement))
	})
	return filepath.Join(dir, "bin", "python")
}
