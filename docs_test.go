package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	codeBlockPattern   = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")
	commandLinePattern = regexp.MustCompile("(?m)(?:^|`)tallygate ([a-z][^`#|>&\n]*)")
	linkPattern        = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]+))?\)`)
	headingPattern     = regexp.MustCompile(`(?m)^#+ (.+)$`)
	nonAnchorPattern   = regexp.MustCompile(`[^\pL\pN _-]`)
)

// readPages returns the Markdown files in the repository's root and under docs/, keyed by path.
func readPages(t *testing.T) map[string]string {
	paths, err := filepath.Glob("*.md")
	require.NoError(t, err)
	require.NoError(t, filepath.WalkDir("docs", func(path string, _ fs.DirEntry, err error) error {
		if filepath.Ext(path) == ".md" {
			paths = append(paths, path)
		}
		return err
	}))
	pages := map[string]string{}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		pages[path] = string(text)
	}
	return pages
}

// Each YAML block is either a complete topology, or rule tests for the preceding topology on the same page.
func TestDocumentedYAMLIsValid(t *testing.T) {
	t.Parallel()
	blockCount := 0
	for path, text := range readPages(t) {
		topology := ""
		for _, match := range codeBlockPattern.FindAllStringSubmatch(text, -1) {
			language, content := match[1], match[2]
			if language != "yaml" {
				continue
			}
			blockCount++
			t.Run(path, func(t *testing.T) {
				isRuleTest := strings.HasPrefix(content, "tests:")
				if !isRuleTest {
					topology = content
				}
				directory := writeFiles(t, "topology.yaml", topology, "test.yaml", content)
				args := []string{"validate", "-f", filepath.Join(directory, "topology.yaml")}
				if isRuleTest {
					args = []string{"test", directory}
				}
				exitCode, output := runCommand(t, args...)
				require.Zero(t, exitCode, "%s\n%s", content, output)
			})
		}
	}
	require.Greater(t, blockCount, 15)
}

func TestDocumentedCommandsAndFlagsExist(t *testing.T) {
	t.Parallel()
	for path, text := range readPages(t) {
		for _, match := range commandLinePattern.FindAllStringSubmatch(text, -1) {
			// --help precedes the first flag, so it cannot be parsed as a flag's value and the command never runs.
			command, _, _ := strings.Cut(match[1], " -")
			flags := match[1][len(command):]
			exitCode, output := runCommand(t, strings.Fields(command+" --help "+flags)...)
			assert.Zero(t, exitCode, "%s: %s: %s", path, match[0], output)

			// For an unknown subcommand, --help prints the parent's help and succeeds. Placeholders are upper case.
			words, hasSubcommands := strings.Fields(command), strings.Contains(output, "Available Commands:")
			if hasSubcommands && len(words) > 1 && words[1] == strings.ToLower(words[1]) {
				assert.Contains(t, output, "\n  "+words[1]+" ", "%s: %s", path, match[0])
			}
		}
	}
}

// listAnchors returns the anchors that GitHub generates for the headings in markdown.
func listAnchors(markdown string) (anchors []string) {
	for _, match := range headingPattern.FindAllStringSubmatch(codeBlockPattern.ReplaceAllString(markdown, ""), -1) {
		heading := nonAnchorPattern.ReplaceAllString(strings.ToLower(match[1]), "")
		anchors = append(anchors, strings.ReplaceAll(heading, " ", "-"))
	}
	return anchors
}

func TestDocumentationLinksResolve(t *testing.T) {
	t.Parallel()
	pages, anchorsByPath := readPages(t), map[string][]string{}
	for path, text := range pages {
		anchorsByPath[path] = listAnchors(text)
	}
	for path, text := range pages {
		for _, match := range linkPattern.FindAllStringSubmatch(text, -1) {
			targetPath, anchor := path, match[2]
			if match[1] != "" {
				targetPath = filepath.Join(filepath.Dir(path), match[1])
			}
			_, err := os.Stat(targetPath)
			assert.NoError(t, err, path)
			if anchor != "" {
				assert.Contains(t, anchorsByPath[targetPath], anchor, "%s links to %s", path, match[0])
			}
		}
		if strings.HasPrefix(path, "docs/") {
			isLinked := strings.Contains(pages["README.md"], "("+path+")")
			assert.True(t, isLinked, "README.md has no link to %s", path)
		}
	}
}
