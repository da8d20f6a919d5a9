package binlog

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"tallygate/ingest"
)

// gapsByStatement has the expected tables of each statement, with default schema s. The prefix "-" marks
// ingest.GapDeletesOnly.
var gapsByStatement = []struct{ sql, expected string }{
	{"/* job */ insert LOW_PRIORITY into `a``b`.t VALUES ('x')", "a`b.t"},
	{"REPLACE INTO percona.checksums SELECT * FROM pay", "percona.checksums"},
	{"UPDATE pay JOIN x.y SET n = (SELECT 1 FROM z)", "s.pay x.y"},
	{"-- comment\nDELETE FROM pay WHERE id IN (SELECT id FROM z)", "s.pay"},
	{"LOAD DATA INFILE 'a TABLE b' INTO TABLE `pay` (a)", "s.pay"},
	{"SET STATEMENT max_statement_time=1 FOR TRUNCATE pay", "-s.pay"},
	{"SELECT `s`.`f`()", "."},
	{"/*!40000 TRUNCATE TABLE x.pay */", "-x.pay"},
	{"DROP TABLE IF EXISTS `a`,`x`.`b` /* by */", "-s.a -x.b"},
	{"DROP TEMPORARY TABLE IF EXISTS pay", ""},
	{"DROP DATABASE IF EXISTS x", "-x."},
	{"RENAME TABLE a TO b, c TO x.d", "-s.a s.b -s.c x.d"},
	{"rename /* gh-ost */ table `s`.`pay` to `s`.`_pay_20240102030405_del`, `s`.`_pay_gho` to `s`.`pay`", ""},
	{"RENAME TABLE pay TO __pay_old, __pay_new TO pay", ""},
	{"RENAME TABLE _other_new TO pay", "-s._other_new s.pay"},
	{"ALTER TABLE pay RENAME TO old", "-s.pay s.old"},
	{"ALTER TABLE pay RENAME COLUMN a TO b, DROP `partition`, COMMENT 'DROP PARTITION'", ""},
	{"ALTER TABLE pay DROP PARTITION p0", "-s.pay"},
	{"ALTER TABLE pay EXCHANGE PARTITION p0 WITH TABLE old", "s.pay s.old"},
	{"ALTER TABLE pay CONVERT TO CHARACTER SET utf8mb4", ""},
	{"CREATE TABLE pay (`select` INT)", ""},
	{"CREATE OR REPLACE TABLE pay AS SELECT 1", "-s.pay s.pay"},
	{"CREATE DEFINER=root TRIGGER t AFTER INSERT ON pay FOR EACH ROW DELETE FROM pay", ""},
	{"ALTER USER u IDENTIFIED BY 'TRUNCATE'", ""},
}

func TestFindGaps(t *testing.T) {
	for _, test := range gapsByStatement {
		var actual []string
		for _, gap := range findGaps("s", []byte(test.sql)) {
			actual = append(actual, map[ingest.GapKind]string{ingest.GapDeletesOnly: "-"}[gap.Kind]+gap.Table.String())
		}
		assert.Equal(t, test.expected, strings.Join(actual, " "), test.sql)
	}
}

func FuzzStatement(f *testing.F) {
	for _, test := range gapsByStatement {
		f.Add(test.sql)
	}
	f.Fuzz(func(t *testing.T, sql string) {
		assert.Equal(t, findGaps("s", []byte(sql)), findGaps("s", []byte("/* comment */ "+sql)))
	})
}
