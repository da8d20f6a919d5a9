package console_test

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"tallygate/internal/console"

	"github.com/stretchr/testify/require"
)

func TestFilesAreServedWithContentSecurityPolicyAndETag(t *testing.T) {
	getPath := func(path, etag string) *httptest.ResponseRecorder {
		response, request := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, path, nil)
		request.Header.Set("If-None-Match", etag)
		console.NewHandler().ServeHTTP(response, request)
		return response
	}
	for path, expectedType := range map[string]string{
		"/cases/5f0c": "text/html", "/static/main.js": "javascript", "/static/styles/base.css": "text/css",
	} {
		response := getPath(path, "")
		require.Contains(t, response.Header().Get("Content-Type"), expectedType)
		require.Contains(t, response.Header().Get("Content-Security-Policy"), "default-src 'none'; script-src 'self';")
		require.Equal(t, http.StatusNotModified, getPath(path, response.Header().Get("ETag")).Code)
	}
	for _, path := range []string{"/static/none.js", "/static/lib", "/static/../console.go", "/api/v2/cases"} {
		require.Equal(t, http.StatusNotFound, getPath(path, "").Code, path)
	}
}

func TestEveryLabelHasChineseTranslation(t *testing.T) {
	files, err := filepath.Glob("web/*/*.js")
	require.NoError(t, err)
	editorFiles, err := filepath.Glob("web/pages/editor/*.js")
	require.NoError(t, err)
	commonTable, err := os.ReadFile("web/lib/translations.js")
	require.NoError(t, err)
	callPattern, labelCount := regexp.MustCompile(`\bt\(('(?:[^'\\]|\\.)*'|"[^"]*")[,)]`), 0
	for _, file := range slices.Concat(files, editorFiles, []string{"web/main.js"}) {
		source, err := os.ReadFile(file)
		require.NoError(t, err)
		// Only some directories have a table of their own.
		directoryTable, _ := os.ReadFile(filepath.Join(filepath.Dir(file), "translations.js"))
		tables := string(slices.Concat(source, directoryTable, commonTable))
		for _, match := range callPattern.FindAllStringSubmatch(string(source), -1) {
			labelCount++
			if !strings.Contains(tables, match[1]+":") {
				t.Errorf("%s has no Chinese translation for %s", file, match[1])
			}
		}
	}
	require.Greater(t, labelCount, 200)
}
