package main

import (
	"cmp"
	"fmt"

	"tallygate/test/servers"
)

const (
	paymentColumnCount = 12
	paymentSchema      = `CREATE DATABASE shop; USE shop;
		CREATE TABLE payment (
			id BIGINT PRIMARY KEY, order_no VARCHAR(32), buyer BIGINT, merchant INT, amount DECIMAL(14,2),
			fee DECIMAL(14,2), currency CHAR(3), status VARCHAR(16), memo VARCHAR(64),
			revision INT, created DATETIME(6), updated DATETIME(6));
		INSERT INTO payment (id, revision) VALUES (0, 0);
		CREATE TABLE steps (n INT PRIMARY KEY);
		INSERT INTO steps
			WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 1000) SELECT n FROM s;
		CREATE PROCEDURE fill (seed BIGINT UNSIGNED, total INT, size INT) BEGIN
			DECLARE done INT DEFAULT 0;
			WHILE done < total DO
				INSERT INTO payment SELECT i, LEFT(SHA2(r, 256), 24), r, r % 5000,
					r % 100000 / 100, r % 300 / 100, 'EUR',
					ELT(1 + r % 3, 'PAID', 'PENDING', 'CLOSED'), CONCAT('web checkout ', HEX(r)), 1,
					'2024-01-01' + INTERVAL i * 1001 MICROSECOND,
					'2024-01-01' + INTERVAL i * 1001 + r % 1000000 MICROSECOND
				FROM (SELECT done + n AS i, CRC32(CONCAT(seed, '/', done + n)) AS r
					FROM steps WHERE n <= LEAST(size, total - done)) numbers;
				SET done = done + size;
			END WHILE;
		END`
)

// paymentDatabase is a server with the table shop.payment, which initially has only a sentinel row with id 0.
type paymentDatabase struct{ *servers.MySQL }

func startPayments(t servers.T) paymentDatabase {
	db := startNonDurableMySQL(t)
	db.RunSQL(t, paymentSchema)
	return paymentDatabase{db}
}

// insertRows inserts the ids 1 to rowCount, in transactions of at most 1,000 rows.
func (db paymentDatabase) insertRows(t servers.T, seed uint64, rowCount, rowsPerTransaction int) {
	db.RunSQL(t, fmt.Sprintf("CALL shop.fill(%d, %d, %d)", seed, rowCount, cmp.Or(rowsPerTransaction, 1000)))
}
