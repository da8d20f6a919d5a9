// Package console serves the static files of the web console.
package console

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"net/http"
	"strings"
	"time"
)

//go:embed web
var webFiles embed.FS

// contentSecurityPolicy allows only same-origin resources. Its Trusted Types directives make the browser reject any
// string that would be parsed as markup or script.
const contentSecurityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; " +
	"connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; " +
	"require-trusted-types-for 'script'; trusted-types 'none'"

// NewHandler serves the embedded files under /static/, and index.html for any other path outside /api/, because routing
// is client-side. The files contain no user data, so they need no authentication.
func NewHandler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		name, isStatic := strings.CutPrefix(r.URL.Path, "/static/")
		if !isStatic {
			name = "index.html"
		}
		content, err := fs.ReadFile(webFiles, "web/"+name)
		isRead := r.Method == http.MethodGet || r.Method == http.MethodHead
		if err != nil || !isRead || strings.HasPrefix(r.URL.Path, "/api/") {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("Content-Security-Policy", contentSecurityPolicy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Referrer-Policy", "same-origin")
		w.Header().Set("Cache-Control", "no-cache")
		w.Header().Set("ETag", fmt.Sprintf(`"%.8x"`, sha256.Sum256(content)))
		http.ServeContent(w, r, name, time.Time{}, bytes.NewReader(content))
	})
}
